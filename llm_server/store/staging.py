"""Large values that are stored whole reach a script by name, since it would stall Redis by copying them.

A plain command writes the value to a key that soon expires. The script decides whether to store it,
and does so by renaming that key (lua/lib/staging.lua). Fields that join an existing hash cannot be renamed
into it, so they are written in one transaction with the script.
"""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import redis

from llm_server.runtime.pacing import take_turn
from llm_server.store.connection import Store, StoreError, execute_unquoted
from llm_server.store.pieces import PIECE_BYTES
from llm_server.store.scripts import Script

T = TypeVar("T")

STAGED_SECONDS = 15  # how long a value stays if its process dies before the script runs


def is_large(value: bytes | Mapping[str, bytes]) -> bool:
    return (len(value) if isinstance(value, bytes) else sum(map(len, value.values()))) > PIECE_BYTES


@contextmanager
def staged(store: Store, value: bytes | Mapping[str, bytes]) -> Iterator[str | None]:
    """The key of a string or hash that holds `value`. None if that is small enough to pass to a script."""
    if not is_large(value):
        yield None
        return
    take_turn()
    key = store.names.staged + secrets.token_hex(8)
    try:
        with store.redis.pipeline() as pipe:
            if isinstance(value, bytes):
                pipe.set(key, value)
            else:
                pipe.hset(key, mapping=value)
            execute_unquoted(pipe.expire(key, STAGED_SECONDS))
        yield key
    finally:
        with suppress(StoreError):
            store.redis.unlink(key)


def set_fields_and_call(
    store: Store,
    key: str,
    guard: tuple[str, str],
    fields: Mapping[str, bytes],
    script: Script[T],
    **args: object,
) -> T | None:
    """Set fields of the hash `key` and run a script, atomically.

    `guard` is a field of the hash and its value. If it has another, nothing is done and the result is None.
    """
    source = script.link(store.server.redis_prefix).script
    while True:
        take_turn()
        with store.redis.pipeline() as pipe, suppress(redis.WatchError):  # the hash changed, so look again
            pipe.watch(key)
            if pipe.hget(key, guard[0]) != guard[1].encode():
                return None
            pipe.multi()
            pipe.hset(key, mapping=fields).eval(source, 0, *script.encode(args))
            return script.decode(execute_unquoted(pipe)[-1])
