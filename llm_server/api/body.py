"""JSON in and out, within the stated limits."""

import re
from itertools import accumulate
from typing import Any, TypeVar
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Response

from llm_server.errors import GatewayError, invalid, missing
from llm_server.pacing import give_way

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_STRETCH = 100_000


class _Json(Response):
    def get_wsgi_response(self, environ: WSGIEnvironment) -> tuple[Any, str, list[tuple[str, str]]]:
        if environ["REQUEST_METHOD"] != "POST":
            return super().get_wsgi_response(environ)
        # Werkzeug would copy the headers, to mend those of redirects and empty answers, and wrap the body.
        return self.response, self.status, self.headers.to_wsgi_list()


def decode(data: bytes, shape: type[T], max_depth: int) -> T:
    """Read JSON as `shape`. A 400 names the field that is wrong."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    if _deeper_than(data, max_depth):
        raise invalid(f"The JSON is nested deeper than the limit (max_json_depth) of {max_depth}.")
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise misfit(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error).replace("unexpected end of hex escape", "a \\u escape is half of a surrogate pair")
        raise invalid(f"The body is not valid JSON: {cause}.", code="invalid_json") from None


def misfit(error: msgspec.ValidationError, under: str = "") -> GatewayError:
    """The 400 for a value that does not fit its type. `under` is the field that held the value."""
    text = str(error).replace(" - at `key` in ", " as a key - at ").replace("[...]", "")
    problem, _, where = text.partition(" - at `$")
    param = (under + where.partition("`")[0]).strip(".")
    if absent := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return missing(f"{param}.{absent[1]}".strip("."))
    return invalid(f"'{param or 'body'}' is not valid: {problem[:300]}.", param or None)


def json_response(value: object, status: int = 200) -> Response:
    return _Json(msgspec.json.encode(value), status, content_type="application/json")


def _deeper_than(data: bytes, limit: int) -> bool:
    if len(data) <= _STRETCH and data.count(b"[") + data.count(b"{") <= limit:
        return False
    depth = inside = 0
    escape = b""
    for start in range(0, len(data), _STRETCH):
        if start:
            give_way()
        text = (escape + data[start : start + _STRETCH]).replace(b"\\\\", b"")
        escape = b"\\" * text.endswith(b"\\")
        # With escapes gone, every second run between quotes is outside a string.
        runs = text.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        steps = memoryview(b"".join(runs[inside::2]).translate(_STEPS)).cast("b")
        if max(accumulate(steps, initial=depth)) > limit:
            return True
        depth, inside = depth + sum(steps), (inside + len(runs) - 1) % 2
    return False
