"""The routes of the Files API."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, BinaryIO, Literal
from urllib.parse import quote

import gevent
import msgspec
from flask import Blueprint, Response
from flask.blueprints import BlueprintSetupState
from msgspec import Meta, Struct, field

from llm_server.api.body import json_response, validation_error
from llm_server.api.context import current
from llm_server.api.paging import CursorPage, query
from llm_server.api.upload import CHUNK, disk_failed, receive
from llm_server.config import DAY, MIB
from llm_server.errors import invalid, unsupported
from llm_server.pipeline.core import Pipeline
from llm_server.records import disk
from llm_server.records.files import FileRecord, Files
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.connection import StoreError

log = logging.getLogger(__name__)
blueprint = Blueprint("files", __name__, url_prefix="/files")

Lifetime = Annotated[int, Meta(ge=1, le=30 * DAY)]
MAX_FILE_BYTES = 200 * MIB
MAX_NAME_LENGTH = 255
CLEANUP_SECONDS = 600


class UploadForm(Struct):
    purpose: str
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Lifetime | None = field(default=None, name="expires_after[seconds]")


class FilePage(CursorPage):
    purpose: str = ""


@blueprint.record_once
def _start(state: BlueprintSetupState) -> None:
    pipeline = state.app.extensions["llm_server"]
    pipeline.background.spawn(_remove_orphans_forever, pipeline)


@blueprint.post("")
def upload() -> Response:
    files, account = _files_and_account()
    id = files.new_id()
    files.reserve(account, id, 0)
    try:
        with disk.create(files.path(id)) as file:
            filename, fields = receive(
                file, MAX_FILE_BYTES, files.require_room, partial(files.reserve, account, id)
            )
            form, size = _checked(filename, fields.to_dict()), file.tell()
            disk.sync(file)
        seconds, now = lifetime(current().pipeline, form.seconds), int(time.time())
        record = FileRecord(id, size, now, now + int(seconds), filename, form.purpose)
        files.publish(account, record, seconds)
    except Exception as error:
        with suppress(StoreError):
            files.drop(id)
        if isinstance(error, OSError):
            raise disk_failed(error) from None
        raise
    return json_response(_as_json(record))


@blueprint.get("")
def list_files() -> Response:
    files, account = _files_and_account()
    page = query(FilePage)
    rows = files.walk(account, "record", after=page.after, newest_first=page.order == "desc")
    records = (msgspec.json.decode(row[0], type=FileRecord) for row in rows)
    wanted = (_as_json(record) for record in records if page.purpose in ("", record.purpose))
    return json_response(page.of(wanted, 10_000, 10_000))


@blueprint.get("/<id>")
def retrieve(id: str) -> Response:
    files, account = _files_and_account()
    return json_response(_as_json(files.find(account, id)))


@blueprint.get("/<id>/content")
def content(id: str) -> Response:
    files, account = _files_and_account()
    record = files.find(account, id)
    try:
        file = files.path(record.id).open("rb")
    except OSError as error:
        raise disk_failed(error) from None
    headers = {
        "content-length": str(record.bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(record.filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    response = Response(_chunks(file), 200, headers, content_type="application/octet-stream")
    response.call_on_close(file.close)
    return response


@blueprint.delete("/<id>")
def delete(id: str) -> Response:
    files, account = _files_and_account()
    files.drop(files.find(account, id).id)
    return json_response({"id": id, "object": "file", "deleted": True})


def lifetime(pipeline: Pipeline, asked: int | None) -> float:
    most = pipeline.config.storage.file_ttl_seconds
    return min(asked or most, most)


def _files_and_account() -> tuple[Files, str]:
    ctx = current()
    account = ctx.authenticate(stores=True).account.name
    return Files(ctx.pipeline.store, ctx.pipeline.config), account


def _checked(filename: str, fields: dict[str, str]) -> UploadForm:
    try:
        form = msgspec.convert(fields, UploadForm, strict=False)
    except msgspec.ValidationError as error:
        raise validation_error(error) from None
    if form.purpose != "batch":
        raise unsupported("purpose", "only batches use files here, so it must be 'batch'")
    if len(filename) > MAX_NAME_LENGTH:
        raise invalid(f"A file's name may have {MAX_NAME_LENGTH} characters.", "file")
    return form


def _as_json(record: FileRecord) -> dict[str, Any]:
    return msgspec.structs.asdict(record) | {"object": "file", "status": "processed"}


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        yield chunk
        yield_to_loop()


def _remove_orphans_forever(pipeline: Pipeline) -> None:
    gevent.sleep(2)
    while True:
        try:
            disk.remove_orphans(pipeline.store, pipeline.config.server.files_path)
        except (StoreError, OSError) as error:
            log.warning("could not tidy files_dir: %s", error)
        gevent.sleep(CLEANUP_SECONDS)
