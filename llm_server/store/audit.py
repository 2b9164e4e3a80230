"""The log of what operators did."""

import msgspec
from msgspec import Struct

from llm_server.config import DAY
from llm_server.store.accounts import KeyRecord
from llm_server.store.connection import Store

MOST_ACTIONS = 10_000
KEPT_SECONDS = 400 * DAY


class Action(Struct, frozen=True):
    at: float  # Unix time
    account: str
    key: str
    action: str
    target: str
    detail: str
    version: int = 1


def record(store: Store, by: KeyRecord, action: str, target: str = "", detail: str = "") -> None:
    seconds, microseconds = store.redis.time()
    entry = Action(seconds + microseconds / 1e6, by.account, by.id, action, target, detail)
    store.run("audit", msgspec.json.encode(entry), entry.at * 1000, MOST_ACTIONS, KEPT_SECONDS * 1000)


def actions(store: Store, offset: int, limit: int) -> tuple[list[Action], int]:
    """Some of them, newest first, and how many there are."""
    with store.redis.pipeline(transaction=False) as pipe:
        pipe.zrevrange(store.names.audit, offset, offset + limit - 1).zcard(store.names.audit)
        stored, count = pipe.execute()
    return [msgspec.json.decode(each, type=Action) for each in stored], count
