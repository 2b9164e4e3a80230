"""A multipart upload, written to disk as it arrives."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

import flask
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge
from werkzeug.sansio import multipart

from llm_server.config import MIB
from llm_server.errors import GatewayError, invalid, missing
from llm_server.pacing import give_way

MAX_FILE_BYTES = 200 * MIB
CHUNK = 256 * 1024
_MAX_FORM_BYTES = 64 * 1024  # all of an upload but the file
_MAX_PARTS = 16


def receive(file: BinaryIO, reserve: Callable[[int], None]) -> tuple[str, dict[str, str]]:
    """Returns the file's name and the other fields. `reserve` is told its size after each MiB."""
    filename: str | None = None
    fields: dict[str, bytes] = {}
    field: str | None = None
    reserved = 0
    for event in _events(file):
        if isinstance(event, multipart.File) and event.name == "file" and filename is None:
            filename, field = event.filename, None
        elif isinstance(event, multipart.File | multipart.Field):
            if event.name == "file":
                raise invalid("'file' must be one uploaded file. With curl, write -F file=@PATH.", "file")
            fields[field := event.name or ""] = b""
        elif isinstance(event, multipart.Data) and field is not None:
            fields[field] += event.data
        elif isinstance(event, multipart.Data):
            size = file.tell() + len(event.data)
            if size > MAX_FILE_BYTES:
                raise _too_large()
            if size > reserved + MIB:
                reserve(reserved := size)
            file.write(event.data)
    if filename is None:
        raise missing("file")
    return filename, {name: value.decode(errors="replace") for name, value in fields.items()}


def _events(file: BinaryIO) -> Iterator[multipart.Event]:
    request = flask.request
    boundary = request.mimetype_params.get("boundary")
    if request.mimetype != "multipart/form-data" or not boundary:
        raise invalid("Send the file as multipart/form-data, with the fields 'file' and 'purpose'.")
    if (request.content_length or 0) > MAX_FILE_BYTES + _MAX_FORM_BYTES:
        raise _too_large()
    decoder, received = multipart.MultipartDecoder(boundary.encode(), max_parts=_MAX_PARTS), 0
    try:
        while not isinstance(event := decoder.next_event(), multipart.Epilogue):
            if not isinstance(event, multipart.NeedData):
                yield event
            elif received - file.tell() > _MAX_FORM_BYTES:
                raise RequestEntityTooLarge
            else:
                give_way()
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


def _too_large() -> GatewayError:
    message = f"The file is larger than the limit of {MAX_FILE_BYTES // MIB} MiB."
    return GatewayError(413, "request_too_large", message, param="file")
