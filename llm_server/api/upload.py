"""A multipart upload, written to disk as it arrives."""

import errno
import logging
from collections.abc import Callable, Iterator
from typing import BinaryIO

import flask
from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge
from werkzeug.sansio import multipart

from llm_server.api.body import refuse_compressed
from llm_server.config import MIB
from llm_server.errors import GatewayError, invalid, missing
from llm_server.runtime.pacing import yield_to_loop

log = logging.getLogger(__name__)

CHUNK = 256 * 1024
_MAX_FORM_BYTES = 64 * 1024  # all of an upload but the file
_MAX_PARTS = 16


def receive(
    file: BinaryIO,
    max_bytes: int,
    require_room: Callable[[int], None],
    reserve: Callable[[int], None] | None = None,
) -> tuple[str, MultiDict[str, str]]:
    """Returns the file's name and the other fields.

    Calls `reserve` with the size so far after each MiB, and `require_room` with the size of each write.
    """
    filename: str | None = None
    fields: list[tuple[str, bytearray]] = []
    field: bytearray | None = None
    reserved = 0
    for event in _events(file, max_bytes):
        if isinstance(event, multipart.File) and event.name == "file" and filename is None:
            filename, field = event.filename, None
        elif isinstance(event, multipart.File | multipart.Field):
            if event.name == "file":
                raise invalid("'file' must be one uploaded file. With curl, write -F file=@PATH.", "file")
            fields.append((event.name or "", field := bytearray()))
        elif isinstance(event, multipart.Data) and field is not None:
            field += event.data
        elif isinstance(event, multipart.Data):
            size = file.tell() + len(event.data)
            if size > max_bytes:
                raise _too_large(max_bytes)
            if reserve and size > reserved + MIB:
                reserve(reserved := size)
            require_room(len(event.data))
            file.write(event.data)
    if filename is None:
        raise missing("file")
    return filename, MultiDict([(name, value.decode(errors="replace")) for name, value in fields])


def disk_failed(error: OSError) -> GatewayError:
    if error.errno == errno.ENOSPC:
        log.error("an upload was refused: %s", error)
        message = (
            "The server's disk has too little room for this file. Delete some files, or try again later."
        )
        return GatewayError(503, "files_unavailable", message)
    log.error("files_dir must be writable and the same for every web process: %s", error)
    return GatewayError(503, "files_unavailable", f"The server cannot use its files_dir: {error.strerror}.")


def _events(file: BinaryIO, max_bytes: int) -> Iterator[multipart.Event]:
    request = flask.request
    refuse_compressed(request.environ)
    boundary = request.mimetype_params.get("boundary")
    if request.mimetype != "multipart/form-data" or not boundary:
        raise invalid("Send the file as multipart/form-data, in the field 'file'.")
    if (request.content_length or 0) > max_bytes + _MAX_FORM_BYTES:
        raise _too_large(max_bytes)
    decoder, received = multipart.MultipartDecoder(boundary.encode(), max_parts=_MAX_PARTS), 0
    try:
        while not isinstance(event := decoder.next_event(), multipart.Epilogue):
            if not isinstance(event, multipart.NeedData):
                yield event
            elif received - file.tell() > _MAX_FORM_BYTES:
                raise RequestEntityTooLarge
            else:
                yield_to_loop()
                chunk = request.stream.read(CHUNK)
                received += len(chunk)
                decoder.receive_data(chunk or None)
    except RequestEntityTooLarge:
        limit = f"{_MAX_PARTS} fields and {_MAX_FORM_BYTES} bytes"
        raise invalid(f"Apart from its file, an upload may have {limit}.") from None
    except ValueError:
        raise invalid("The upload is not whole multipart/form-data, with headers in UTF-8.") from None
    except (OSError, ClientDisconnected):
        raise GatewayError(408, "body_incomplete", "The upload stopped before its end.") from None


def _too_large(max_bytes: int) -> GatewayError:
    message = f"The file is larger than the limit of {max_bytes // MIB} MiB."
    return GatewayError(413, "request_too_large", message, param="file")
