"""The routes of the Batch API."""

import time
from functools import partial
from typing import Any, Literal

from flask import Blueprint, Response, current_app
from flask.blueprints import BlueprintSetupState
from gevent.lock import Semaphore
from msgspec import Raw, Struct

from llm_server.api.batch.driver import drive
from llm_server.api.batch.endpoints import ENDPOINTS
from llm_server.api.batch.file_routes import Lifetime, lifetime
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.drivers import Drivers
from llm_server.api.fields.reading import Fields, read
from llm_server.api.paging import CursorPage, Metadata, query
from llm_server.api.responses.transcript import usage_of
from llm_server.config import DAY
from llm_server.errors import invalid, unsupported
from llm_server.generation import Usage
from llm_server.records.batches import Batches, BatchRecord, batch_of
from llm_server.records.files import Files

blueprint = Blueprint("batches", __name__, url_prefix="/batches")

_DRIVERS = "llm_server.batch_drivers"
_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


class Expiry(Struct):
    seconds: Lifetime
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Fields, kw_only=True):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


@blueprint.record_once
def _start(state: BlueprintSetupState) -> None:
    extensions = state.app.extensions
    extensions[_DRIVERS] = Drivers(extensions["llm_server"], "batch", partial(drive, Semaphore()))


@blueprint.post("")
def create() -> Response:
    batches, account = _batches_and_account()
    pipeline, body = current().pipeline, read(current().body(Raw), BatchBody)
    if body.endpoint not in ENDPOINTS:
        raise unsupported("endpoint", f"a batch is for one of {', '.join(ENDPOINTS)}")
    if body.completion_window != "24h":
        raise unsupported("completion_window", "the only window is '24h'")
    file = Files(pipeline.store, pipeline.config).find(account, body.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise invalid("That file holds the results of a batch, and not requests.", "input_file_id")
    now, expiry = int(time.time()), body.output_expires_after
    seconds = lifetime(pipeline, expiry.seconds if expiry else None)
    batch = BatchRecord(
        batches.new_id(), account, body.endpoint, file.id, body.metadata, now, now + DAY, seconds
    )
    current_app.extensions[_DRIVERS].start(batches.create(batch))
    return json_response(_as_json(batch))


@blueprint.get("")
def list_batches() -> Response:
    batches, account = _batches_and_account()
    page = query(CursorPage)
    rows = batches.walk(account, "record", "cancel", after=page.after, newest_first=page.order == "desc")
    return json_response(page.of(_as_json(batch_of(*row)) for row in rows))


@blueprint.get("/<id>")
def retrieve(id: str) -> Response:
    batches, account = _batches_and_account()
    return json_response(_as_json(batches.find(account, id)))


@blueprint.post("/<id>/cancel")
def cancel(id: str) -> Response:
    batches, account = _batches_and_account()
    batch, lease = batches.begin_cancelling(account, id)
    if lease:
        current_app.extensions[_DRIVERS].start(lease)
    return json_response(_as_json(batch))


def _batches_and_account() -> tuple[Batches, str]:
    ctx = current()
    account = ctx.authenticate(stores=True).account.name
    return Batches(ctx.pipeline.store, ctx.pipeline.config), account


def _as_json(batch: BatchRecord) -> dict[str, Any]:
    progress = batch.progress
    files = progress.files if batch.status in _FINAL_STATUSES else {}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model or "",  # OpenAI's spec has no null here
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "output_file_id": files.get("output"),
        "error_file_id": files.get("error"),
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{
            f"{each}_at": batch.times.get(each)
            for each in ("in_progress", "finalizing", "cancelling", *_FINAL_STATUSES)
        },
        "request_counts": {"total": batch.total, "completed": progress.completed, "failed": progress.failed},
        "usage": usage_of(Usage(progress.input_tokens, progress.output_tokens, progress.cached_tokens)),
        "metadata": batch.metadata,
    }
