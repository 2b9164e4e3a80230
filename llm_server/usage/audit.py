"""The log of what operators did."""

import msgspec
from msgspec import Struct

from llm_server.config import DAY
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script

MAX_ACTIONS = 10_000
TTL_SECONDS = 400 * DAY
COMMAND_LINE = "(command line)"  # stands for the account, where an action needed no key


class Action(Struct, frozen=True):
    at: float  # Unix time
    account: str
    key: str
    action: str
    target: str
    detail: str
    version: int = 1


_AUDIT = Script("usage/lua/audit.lua", type(None))


def record(store: Store, account: str, key: str, action: str, target: str = "", detail: str = "") -> None:
    seconds, microseconds = store.redis.time()
    entry = Action(seconds + microseconds / 1e6, account, key, action, target, detail)
    store.call(
        _AUDIT,
        action=Blob(msgspec.json.encode(entry)),
        at_ms=entry.at * 1000,
        max_actions=MAX_ACTIONS,
        ttl_ms=TTL_SECONDS * 1000,
    )


def actions(store: Store, offset: int, limit: int) -> tuple[list[Action], int]:
    """One page of the log, newest first, and the log's length."""
    with store.redis.pipeline(transaction=False) as pipe:
        pipe.zrevrange(store.names.audit, offset, offset + limit - 1).zcard(store.names.audit)
        stored, count = pipe.execute()
    return [msgspec.json.decode(each, type=Action) for each in stored], count
