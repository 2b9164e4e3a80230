"""Whether Redis has memory left. Without it, no request is admitted."""

from types import NoneType

from redis.exceptions import OutOfMemoryError

from llm_server.store.connection import Store
from llm_server.store.scripts import Script

_CHECK = Script("store/lua/check_memory.lua", NoneType)


def check_memory(store: Store) -> None:
    """Raises if Redis is out of memory."""
    store.call(_CHECK)


def has_memory(store: Store) -> bool:
    try:
        check_memory(store)
    except OutOfMemoryError:
        return False
    return True
