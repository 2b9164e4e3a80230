"""The routes of the Responses API."""

from functools import partial

from flask import Blueprint, Response, current_app
from flask.blueprints import BlueprintSetupState
from msgspec import Raw, Struct, structs
from msgspec.json import encode

from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.context import RequestContext, current
from llm_server.api.counting import count_prompt
from llm_server.api.drivers import Drivers
from llm_server.api.fields.reading import read
from llm_server.api.paging import CursorPage, query
from llm_server.api.responses.background import (
    BackgroundWork,
    ResponseDriver,
    follow,
    missing_response,
    resume,
)
from llm_server.api.responses.compaction import compact, compaction_object, compaction_response
from llm_server.api.responses.record import Record, decode_record
from llm_server.api.responses.request import ResponseBody
from llm_server.api.responses.turn import ResponseTurn, TurnEvents, decode_items
from llm_server.errors import invalid, missing, not_found
from llm_server.records.base import RecordLease
from llm_server.records.responses import Responses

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
    ctx = current()
    caller = ctx.authenticate()
    body = read(ctx.body(Raw), ResponseBody)
    turn = ResponseTurn(ctx.pipeline, caller, body, ctx.id)
    background, stream = body.background, body.stream
    del body  # or its items would stay in memory beside the turn's
    if turn.compacts:
        transcript = compaction_response(turn, compact(ctx, caller, turn))
        return streaming.event_stream([transcript.frames()]) if stream else json_response(transcript.response)
    if background:
        return _in_background(ctx, caller.account.name, turn, stream)
    reply = ctx.submit(turn.request, stream=stream)
    if stream:
        return streaming.stream(ctx, reply, TurnEvents(turn, reply.model))
    return json_response(turn.answer(reply))


@blueprint.post("/compact")
def compact_conversation() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    body = _unstored_body(ctx)
    if not body.model:
        raise missing("model")
    turn = ResponseTurn(ctx.pipeline, caller, body, ctx.id, keeps_items=True)
    return json_response(compaction_object(turn, compact(ctx, caller, turn)))


@blueprint.post("/input_tokens")
def input_tokens() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    turn = ResponseTurn(ctx.pipeline, caller, _unstored_body(ctx), ctx.id)
    tokens = count_prompt(ctx.pipeline, turn.request, caller)
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


@blueprint.get("/<id>")
def retrieve(id: str) -> Response:
    store, account = _store_and_account()
    wanted, response = query(Retrieval), _response(store, account, id)
    if not wanted.stream:
        return json_response(response)
    if not response["background"]:
        raise invalid("Only a response created with 'background' can be streamed again.", "stream")
    return streaming.event_stream(follow(current().pipeline, response, wanted.starting_after))


@blueprint.get("/<id>/input_items")
def input_items(id: str) -> Response:
    store, account = _store_and_account()
    page = query(CursorPage)
    items = decode_items(_fields(store, account, id, "input")[0])[:: -1 if page.order == "desc" else 1]
    if page.after:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise not_found(f"The input item {page.after[:100]!r}", "after")
        items = items[ids.index(page.after) + 1 :]
    return json_response(page.of(items))


@blueprint.post("/<id>/cancel")
def cancel(id: str) -> Response:
    store, account = _store_and_account()
    if not _response(store, account, id)["background"]:
        raise invalid("Only a response created with 'background' can be cancelled.")
    if lease := store.cancel(id):
        _drivers().start(lease).join()
    return json_response(_response(store, account, id))


@blueprint.delete("/<id>")
def delete(id: str) -> Response:
    store, account = _store_and_account()
    _fields(store, account, id)
    store.drop(id)
    _drivers().stop(id)
    return json_response({"id": id, "object": "response", "deleted": True})


def _unstored_body(ctx: RequestContext) -> ResponseBody:
    return structs.replace(read(ctx.body(Raw), ResponseBody), store=False, background=False)


def _in_background(ctx: RequestContext, account: str, turn: ResponseTurn, stream: bool) -> Response:
    # Submit before storing, so that a refusal reaches the client now, with its HTTP status.
    reply = ctx.submit(turn.request, stream=stream, detached=True)
    lease, record = RecordLease(turn.id), turn.record | {"model": reply.model}
    job = BackgroundWork(turn.request, stream, *ctx.cache_use)
    try:
        turn.save(lease.token, record=encode(record), output=b"[]", request=encode(job))
    except BaseException:
        reply.close()
        raise
    _drivers().start(lease, partial(ResponseDriver(ctx.pipeline, lease, account, record).run, job, reply))
    if stream:
        return streaming.event_stream(follow(ctx.pipeline, record, -1))
    return json_response(record | {"output": []})


def _store_and_account() -> tuple[Responses, str]:
    ctx = current()
    account = ctx.authenticate(stores=True).account.name
    return Responses(ctx.pipeline.store, ctx.pipeline.config), account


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
