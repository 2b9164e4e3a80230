"""The route. A recording lies in files_dir for exactly as long as its request lasts."""

import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path

from flask import Blueprint, Response

from llm_server.api.context import current
from llm_server.api.transcription.form import TranscriptionForm, read_form, transcription_request
from llm_server.api.transcription.formats import transcript_response
from llm_server.api.transcription.recording import Recording, examine
from llm_server.api.upload import disk_failed, receive
from llm_server.config import MIB, StorageConfig
from llm_server.errors import invalid
from llm_server.records import disk
from llm_server.store.free_space import require_room

blueprint = Blueprint("transcription", __name__)

MAX_AUDIO_BYTES = 25 * MIB


@blueprint.post("/v1/audio/transcriptions")
def transcribe() -> Response:
    ctx = current()
    ctx.authenticate()
    config = ctx.pipeline.config
    path = config.server.files_path / f"audio-{secrets.token_hex(16)}"
    try:
        form, recording = _receive(path, config.storage)
        reply = ctx.submit(transcription_request(form, recording, path.name))
        while not reply.wait(disk.ORPHAN_SECONDS / 4):
            with suppress(OSError):
                os.utime(path)  # or it would be taken for that of a process that has died
        result = reply.collect()
    finally:
        disk.remove(path.parent, [path.name])
    return transcript_response(result, form)


def _receive(path: Path, storage: StorageConfig) -> tuple[TranscriptionForm, Recording]:
    try:
        with disk.create(path) as file:
            filename, fields = receive(file, MAX_AUDIO_BYTES, partial(require_room, path.parent, storage))
            if not file.tell():
                raise invalid("'file' is empty.", "file")
        return read_form(fields), disk.in_thread(examine, path, filename)
    except OSError as error:
        raise disk_failed(error) from None
