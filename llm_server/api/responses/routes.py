"""The routes of the Responses API."""

from functools import partial

from flask import Blueprint, Response, current_app
from flask.blueprints import BlueprintSetupState
from msgspec import Raw, Struct
from msgspec.json import encode

from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.drivers import Drivers
from llm_server.api.exchange import Exchange, current
from llm_server.api.fields.reading import read
from llm_server.api.paging import Page, query
from llm_server.api.responses.background import Driver, Job, decode_record, follow, missing_response, resume
from llm_server.api.responses.request import Record, ResponseBody
from llm_server.api.responses.turn import Turn, TurnEvents, decode_items
from llm_server.errors import invalid, not_found
from llm_server.store.records import Lease
from llm_server.store.responses import Responses

blueprint = Blueprint("responses", __name__, url_prefix="/v1/responses")

_DRIVERS = "llm_server.response_drivers"


class Retrieval(Struct):
    stream: bool = False
    starting_after: int = -1


@blueprint.record_once
def _start(state: BlueprintSetupState) -> None:
    state.app.extensions[_DRIVERS] = Drivers(state.app.extensions["llm_server"], "resp", resume)


@blueprint.post("")
def create() -> Response:
    exchange = current()
    caller = exchange.authenticate()
    body = read(exchange.body(Raw), ResponseBody)
    turn = Turn(exchange.pipeline, caller, body)
    if body.background:
        return _in_background(exchange, caller.account.name, turn, body.stream)
    reply = exchange.submit(turn.request, stream=body.stream)
    if body.stream:
        return streaming.stream(exchange, reply, TurnEvents(turn, reply.model))
    return json_response(turn.answer(reply))


@blueprint.get("/<id>")
def retrieve(id: str) -> Response:
    store, account = _open()
    wanted, response = query(Retrieval), _response(store, account, id)
    if not wanted.stream:
        return json_response(response)
    if not response["background"]:
        raise invalid("Only a response created with 'background' can be streamed again.", "stream")
    return streaming.event_stream(follow(current().pipeline, response, wanted.starting_after))


@blueprint.get("/<id>/input_items")
def input_items(id: str) -> Response:
    store, account = _open()
    page = query(Page)
    items = decode_items(_fields(store, account, id, "input")[0])[:: -1 if page.order == "desc" else 1]
    if page.after:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise not_found(f"The input item {page.after[:100]!r}", "after")
        items = items[ids.index(page.after) + 1 :]
    return json_response(page.of(items))


@blueprint.post("/<id>/cancel")
def cancel(id: str) -> Response:
    store, account = _open()
    if not _response(store, account, id)["background"]:
        raise invalid("Only a response created with 'background' can be cancelled.")
    if lease := store.cancel(id):
        _drivers().start(lease).join()
    return json_response(_response(store, account, id))


@blueprint.delete("/<id>")
def delete(id: str) -> Response:
    store, account = _open()
    _fields(store, account, id)
    store.drop(id)
    _drivers().stop(id)
    return json_response({"id": id, "object": "response", "deleted": True})


def _in_background(exchange: Exchange, account: str, turn: Turn, stream: bool) -> Response:
    # It joins the queue first, so that whatever would refuse it does so now, with a real status.
    reply = exchange.submit(turn.request, stream=stream, detached=True)
    lease, record = Lease(turn.id), turn.record | {"model": reply.model}
    job = Job(turn.request, stream, *exchange.cache_use)
    try:
        turn.save(lease.token, record=encode(record), output=b"[]", request=encode(job))
    except BaseException:
        reply.close()
        raise
    _drivers().start(lease, partial(Driver(exchange.pipeline, lease, account, record).run, job, reply))
    if stream:
        return streaming.event_stream(follow(exchange.pipeline, record, -1))
    return json_response(record | {"output": []})


def _open() -> tuple[Responses, str]:
    exchange = current()
    account = exchange.authenticate(stores=True).account.name
    return Responses(exchange.pipeline.store, exchange.pipeline.config), account


def _fields(store: Responses, account: str, id: str, *fields: str) -> list[bytes]:
    row = store.get(account, id, *fields)
    if row is None:
        raise missing_response(id)
    return row


def _response(store: Responses, account: str, id: str) -> Record:
    record, output, active, cancelled = _fields(store, account, id, "record", "output", "driver", "cancel")
    response = decode_record(record) | {"output": Raw(output)}
    if active and cancelled:
        response["status"] = "cancelled"
    elif active and store.started(id):
        response["status"] = "in_progress"
    return response


def _drivers() -> Drivers:
    drivers: Drivers = current_app.extensions[_DRIVERS]
    return drivers
