"""JSON in and out, within the stated limits."""

import re
from itertools import chain
from typing import Any, TypeVar
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Response

from llm_server.api.json_limits import check_structure
from llm_server.api.json_pieces import json_pieces
from llm_server.config import LimitsConfig
from llm_server.errors import GatewayError, invalid, missing
from llm_server.runtime.pacing import before_pass_over

T = TypeVar("T")

_COMPRESSED = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)


class _Json(Response):
    def get_wsgi_response(self, environ: WSGIEnvironment) -> tuple[Any, str, list[tuple[str, str]]]:
        if environ["REQUEST_METHOD"] != "POST":
            return super().get_wsgi_response(environ)
        # Skip Werkzeug's header copy and body wrapper, which only redirects and empty responses need.
        return self.response, self.status, self.headers.to_wsgi_list()


def refuse_compressed(environ: WSGIEnvironment) -> None:
    """A compressed body could cost a thousand times its size."""
    if (header := environ.get("HTTP_CONTENT_ENCODING")) and (coding := _COMPRESSED.search(header)):
        message = f"The body is compressed (Content-Encoding: {coding[1]}). Send it uncompressed."
        raise GatewayError(415, "unsupported_content_encoding", message)


def decode(data: bytes, shape: type[T], limits: LimitsConfig) -> T:
    """Read JSON as `shape`. A 400 names the limit that it is past, or the field that is wrong."""
    check_structure(data, limits)
    return decode_checked(data, shape)


def decode_checked(data: bytes, shape: type[T]) -> T:
    """Like `decode`, for JSON whose structure is known to be within the limits."""
    before_pass_over(len(data))
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise validation_error(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error).replace("unexpected end of hex escape", "a \\u escape is half of a surrogate pair")
        raise invalid(f"The body is not valid JSON: {cause}.", code="invalid_json") from None


def validation_error(error: msgspec.ValidationError, under: str = "") -> GatewayError:
    """The 400 for a value that does not fit its type. `under` is the field that held the value."""
    text = str(error).replace(" - at `key` in ", " as a key - at ").replace("[...]", "")
    problem, _, where = text.partition(" - at `$")
    param = (under + where.partition("`")[0]).strip(".")
    if absent := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return missing(f"{param}.{absent[1]}".strip("."))
    return invalid(f"'{param or 'body'}' is not valid: {problem[:300]}.", param or None)


def json_response(value: object, status: int = 200) -> Response:
    """A value with long LazyArrays is sent in chunks, as fast as the client reads them."""
    pieces = json_pieces(value)
    first, second = next(pieces), next(pieces, None)
    body = first if second is None else chain((first, second), pieces)
    return _Json(body, status, content_type="application/json")
