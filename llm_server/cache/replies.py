"""The response cache, as the operator sees it. Requests read and fill it through lua/lib/replies.lua."""

from msgspec import Struct

from llm_server.store.connection import Store
from llm_server.store.scripts import Script


class _Cleared(Struct):
    cursor: str
    deleted: int


_CLEAR = Script("cache/lua/clear_replies.lua", _Cleared)


def clear_cache(store: Store, account: str = "") -> int:
    """Delete every reply, or those that one account made. Returns how many."""
    cursor, total = "0", 0
    while True:
        page = store.call(_CLEAR, cursor=cursor, account=account or None)
        cursor, total = page.cursor, total + page.deleted
        if cursor == "0":
            return total


def cache_size(store: Store) -> tuple[int, int]:
    """Entries and bytes."""
    with store.redis.pipeline(transaction=False) as pipe:
        entries, size = pipe.zcard(store.names.cache_used).hget(store.names.cache_sizes, "total").execute()
    return entries, int(size or 0)
