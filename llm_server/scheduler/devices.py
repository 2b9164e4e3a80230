"""Devices, and the backends that are loaded on them: what launchers report, and what they are told.

A launcher is whatever loads a device's backends: the process that starts its engines or, for engines that
swap by themselves, the workers together. lua/swap.lua decides, and a launcher only obeys. Memory is in MiB.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import NoneType
from typing import Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field

from llm_server.scheduler.listings import Listing
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob

WORKERS = "workers"  # the launcher of the engines that swap by themselves
STEP_SECONDS = 0.1  # between a launcher's heartbeats
CALM_STEP_SECONDS = 0.5  # the same, while every model is loaded and so nothing can swap
HIDDEN_CAUSE = "The operator can see why."  # for a model whose name the cause could give away
_FOLDERS = re.compile(r"(?<![\w:/])/(?:[^\s/'\"]+/)+")  # of an absolute path

# lua/lib/residents.lua draws them.
Phase = Literal[
    "unloaded", "reserved", "loading", "loaded", "closing", "stopping", "failed", "blocked", "absent"
]
Action = Literal["load", "pin", "unpin", "unload"]


class Entry(Struct, frozen=True, omit_defaults=True):
    """A backend that a launcher can load."""

    id: str
    engine: str  # its model's name, which is the same for its replicas on other devices
    device: str
    memory: int
    idle_ms: float | None = None
    preload: bool = False  # load it now, if it fits beside those that are loaded
    port: int | None = None  # if the settings fix it


class Resident(Entry, frozen=True, kw_only=True):
    """An entry, and what the scheduler keeps of it. Times are in milliseconds, by Redis's clock."""

    launcher: str
    order: int  # in the settings
    phase: Phase
    since: int  # in this phase
    load: int  # how many loads have begun. Reports name it, so that a late one cannot count for the next.
    load_ms: float | None = None  # a moving average
    loading_ms: int = 0  # of all its loads
    loaded_at: int | None = None
    left_at: int | None = None
    wanted_at: int | None = None  # since when a request has waited for it
    held_until: int | None = None  # it stays although it is idle, for a request that is about to come
    caused_by: str = ""  # the job that it is loaded for
    priority: int | None = None  # of that job
    loaded_for: str = ""  # a digest of that job's team or account
    turn_of: str = ""  # such digests of those who were using it when it was last closed while busy
    turn_ended_at: int | None = None
    charged_at: int | None = None  # until when its idle slots have been paid for
    closed_for: str = ""  # the backend that is to have its room
    pinned: bool = False
    requested: bool = False  # by the operator, until that load has ended
    retired: int | None = None  # when it left the settings
    adopted: bool = False  # its engine ran before Redis knew of it, so this load is not timed
    failures: int = 0  # in a row
    retry_at: int | None = None
    error: str = ""  # for clients: why it cannot be loaded

    @property
    def has_failed(self) -> bool:
        """Whether it has had to wait for another try, and has not been loaded since."""
        return bool(self.error) and self.retry_at is not None


def for_clients(cause: str, url: str) -> str:
    """The cause of a failed load, without the engine's address or the folders of its files."""
    return _FOLDERS.sub("", cause.replace(url, "it").replace(urlsplit(url).netloc, "its address"))


class Ended(Struct, frozen=True):
    """An engine has stopped, or could not be loaded."""

    id: str
    load: int
    cause: str = ""  # for the operator
    public_cause: str = ""


class Order(Struct, frozen=True):
    phase: Phase
    load: int
    preload: bool = False


class Orders(Struct, frozen=True):
    registered: bool  # False if Redis has lost the launcher, or has taken it for dead
    calm: bool = False  # every model is loaded
    residents: dict[str, Order] = field(default_factory=dict)  # its own, except those that are just unloaded


class _Registered(Struct):
    taken: str = ""


class _Operated(Struct):
    refused: Literal["absent", "pinned"] | None = None


_OPERATE = script("operate", _Operated)
_REGISTER = script("register", _Registered)
_RESIGN = script("resign", NoneType)
_SWAP = script("swap", Orders)
_decode_resident = msgspec.json.Decoder(Resident, strict=False).decode


def register(
    store: Store,
    launcher: str,
    devices: Mapping[str, int],
    entries: Sequence[Entry],
    listings: Mapping[str, Listing] | None = None,
    running: Mapping[str, int] | None = None,
) -> str:
    """Returns a device that another launcher runs, if there is one. Nothing has changed then."""
    blobs = None
    if listings is not None:
        blobs = {device: Blob(msgspec.json.encode(listing)) for device, listing in listings.items()}
    given = {"devices": devices, "entries": entries, "listings": blobs, "running": running}
    return store.call(_REGISTER, after=(), launcher=launcher, **given).taken


def step(
    store: Store, launcher: str, ended: Sequence[Ended] = (), logs: Mapping[str, str] | None = None
) -> Orders:
    return store.call(_SWAP, launcher=launcher, ended=ended, logs=logs or {})


def resign(store: Store, launcher: str) -> None:
    store.call(_RESIGN, launcher=launcher)


def operate(store: Store, backends: Iterable[str], action: Action) -> Literal["absent", "pinned"] | None:
    """Returns why that cannot be done: nothing runs its devices, or pinned models leave it no room."""
    return store.call(_OPERATE, ids=list(backends), action=action).refused


def read_residents(store: Store, ids: Collection[str] = ()) -> dict[str, Resident]:
    """Those with these ids, or all."""
    key = store.names.residents
    stored = store.redis.hmget(key, list(ids)) if ids else store.redis.hvals(key)
    return {each.id: each for each in map(_decode_resident, filter(None, stored))}
