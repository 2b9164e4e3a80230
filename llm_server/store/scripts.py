"""Running a Lua script with its arguments and result by name. linker.py puts the script together."""

import logging
import re
from collections.abc import Mapping
from typing import Generic, TypeVar

import msgspec
import redis

from llm_server.store.linker import Program, link

T = TypeVar("T")
log = logging.getLogger(__name__)

LEASE_SECONDS = 8  # how long a lease lasts unless it is renewed

# Where an error happened, in Redis's form and in fakeredis's.
_PLACE = re.compile(r'(?:@?user_(?:script|function)|\[string "<python>"\]):(\d+)')


class Blob(bytes):
    """Bytes that cross the border beside the JSON, not escaped inside it. The JSON holds their number.

    Lua reads one with `script.blob(number)` and returns one with `script.attach(bytes)`.
    """


class LuaError(redis.ResponseError):
    """A script failed. The message names the file and line."""


def raise_if_lua_error(error: redis.ResponseError, program: Program) -> None:
    # Out of memory, a read-only replica and the like have classes of their own, and are not bugs.
    if type(error) is redis.ResponseError and _PLACE.search(str(error)):
        message = _PLACE.sub(lambda match: program.place(int(match[1])), str(error))
        log.error("a script failed: %s", message)
        raise LuaError(message) from None


class Script(Generic[T]):
    """`path` is such as "usage/lua/audit.lua". `result` is the type of what it gives `script.result`.

    Arguments that are None are left out, since Lua takes JSON's null for true. For the same reason,
    a Struct with optional fields needs `omit_defaults`. Empty lists are left out of the result.
    """

    def __init__(self, path: str, result: type[T], constants: Mapping[str, object] | None = None) -> None:
        self._path = path
        self._result = result
        self._constants = {"LEASE_MS": LEASE_SECONDS * 1000, **(constants or {})}
        self._programs: dict[str, Program] = {}

    def encode(self, args: Mapping[str, object]) -> list[bytes]:
        blobs: list[bytes] = []

        def attach(blob: object) -> int:
            if not isinstance(blob, Blob):
                raise NotImplementedError(f"a script cannot take a {type(blob).__name__}")
            blobs.append(blob)
            return len(blobs)

        given = {name: value for name, value in args.items() if value is not None}
        return [msgspec.json.encode(given, enc_hook=attach), *blobs]

    def decode(self, reply: list[bytes] | None) -> T:
        parts = reply or [b"null"]
        # Not strict, since Lua has only floats and writes a large whole number as 1e+15.
        return msgspec.json.decode(
            parts[0], type=self._result, strict=False, dec_hook=lambda _, number: Blob(parts[int(number)])
        )

    def link(self, key_prefix: str) -> Program:
        if key_prefix not in self._programs:
            self._programs[key_prefix] = link(self._path, key_prefix, self._constants)
        return self._programs[key_prefix]
