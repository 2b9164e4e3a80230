"""What workers have found out about each backend."""

import msgspec

from llm_server.generation import EngineInfo
from llm_server.store.connection import Store


def report_up(store: Store, backend: str, worker: str, info: EngineInfo) -> bool:
    """Returns whether the backend is still needed: a model routes to it, or a job holds one of its slots."""
    return bool(store.run("report_health", backend, worker, msgspec.json.encode(info), info.slots))


def report_down(store: Store, backend: str, worker: str, problem: str) -> bool:
    """Returns whether the backend is still needed."""
    return bool(store.run("report_health", backend, worker, "", problem))


def set_drained(store: Store, backend: str, drained: bool) -> None:
    """A drained backend finishes its jobs and gets no more."""
    if drained:
        store.redis.hset(store.names.backend + backend, "drained", 1)
    else:
        store.redis.hdel(store.names.backend + backend, "drained")


def forget_holds(store: Store, backend: str) -> None:
    """The engine has restarted, so its slots are empty."""
    store.redis.delete(store.names.holds + backend)
