"""The response cache, as the operator sees it. Requests read and fill it through lua/_cache.lua."""

from llm_server.store.connection import Store


def clear_cache(store: Store, account: str = "") -> int:
    """Forget every reply, or those that one account made. Returns how many."""
    cursor, total = b"0", 0
    while True:
        cursor, forgotten = store.run("clear_cache", cursor, account)
        total += int(forgotten)
        if cursor == b"0":
            return total


def cache_size(store: Store) -> tuple[int, int]:
    """Entries and bytes."""
    with store.redis.pipeline(transaction=False) as pipe:
        entries, size = pipe.zcard(store.names.cache_used).hget(store.names.cache_sizes, "total").execute()
    return entries, int(size or 0)
