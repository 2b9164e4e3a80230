"""The state of each backend: workers report it, the operator drains it, and everyone reads it here."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct, field

from llm_server.generation import EngineInfo
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob

# lua/lib/backends.lua works it out.
BackendState = Literal[
    "unchecked",  # no worker has reported on it lately
    "ready",
    "failing",  # it is up but fails its jobs, so it gets only trial jobs, unless its model has no other
    "down",  # it cannot be reached, is loading a model by itself, or could not be loaded
    "unloaded",  # it is on a device, and is loaded when a request has earned that
    "loading",  # or it waits for others to leave its room
    "unloading",  # it finishes or pauses its jobs, and then leaves
    "draining",  # the operator has drained it: it finishes its jobs and gets no more
]
COLD = ("unloaded", "loading", "unloading")  # it can be asked for, and answers after a load


class BackendStatus(Struct, frozen=True):
    state: BackendState
    health: BackendState  # what its state would be if it were not drained
    busy: int  # slots
    encoded_info: Blob | None = field(default=None, name="info")
    error: str | None = None  # the latest, which may be long past
    error_at: int | None = None

    @property
    def info(self) -> EngineInfo | None:
        return msgspec.json.decode(self.encoded_info, type=EngineInfo) if self.encoded_info else None


class _Read(Struct):
    backends: dict[str, BackendStatus] = field(default_factory=dict)


class _Reported(Struct):
    needed: bool


class _Noted(Struct):
    changed: bool


_NOTE_REFUSED = script("note_refused_fields", _Noted)
_READ = script("read_backends", _Read)
_REPORT = script("report_health", _Reported)


def read_backends(store: Store, ids: Iterable[str]) -> dict[str, BackendStatus]:
    return store.call(_READ, ids=list(ids)).backends


def report_up(store: Store, backend: str, worker: str, info: EngineInfo, load: int | None = None) -> bool:
    """Returns whether the backend is still needed: a model routes to it, or jobs hold or await its slots.

    `load` is the number of the load that was checked, for a backend on a device.
    """
    encoded = Blob(msgspec.json.encode(info))
    return store.call(
        _REPORT, backend=backend, worker=worker, load=load, info=encoded, slots=info.slots
    ).needed


def report_down(store: Store, backend: str, worker: str, problem: str, load: int | None = None) -> bool:
    """Returns whether the backend is still needed."""
    return store.call(_REPORT, backend=backend, worker=worker, load=load, problem=problem).needed


def note_refused_fields(store: Store, backend: str, fields: Iterable[str]) -> bool:
    """Kept until the engine changes or goes down. Returns whether any of them is news."""
    return store.call(_NOTE_REFUSED, backend=backend, fields=list(fields)).changed


def set_drained(store: Store, backend: str, drained: bool) -> None:
    if drained:
        store.redis.hset(store.names.backend + backend, "drained", 1)
    else:
        store.redis.hdel(store.names.backend + backend, "drained")


def clear_slot_caches(store: Store, backend: str) -> None:
    """The engine has restarted, so its slots are empty."""
    store.redis.delete(store.names.slot_caches + backend)
