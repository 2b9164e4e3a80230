"""A web process's heartbeat: it keeps the process's requests alive and brings back what has changed."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress

import gevent
import msgspec
from gevent.lock import Semaphore
from msgspec import Struct, field

from llm_server.config import Config
from llm_server.generation import EngineInfo
from llm_server.runtime.greenlets import spawn_vital
from llm_server.scheduler import cancellation
from llm_server.scheduler.backends import BackendState, read_backends
from llm_server.scheduler.devices import read_residents
from llm_server.scheduler.failures import NO_ROOM, SHUTTING_DOWN
from llm_server.scheduler.inbox import Inbox, Ticket
from llm_server.scheduler.listings import Listing, decode_listing, with_listings
from llm_server.scheduler.routes import routes_of
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store, StoreError, unavailable
from llm_server.store.scripts import LEASE_SECONDS, Blob
from llm_server.usage.ledger import LedgerEntry

log = logging.getLogger(__name__)

BEAT_SECONDS = 1
PLACES_PER_BEAT = 200  # so that a long queue costs Redis no more than a short one
UNSENT_ENTRIES = 100_000
STRAYS_PER_BEAT = 500  # of the entries that no figure counts, so that a flood of them costs little


class _Place(Struct):
    ahead: int
    wait_ms: int


class _News(Struct):
    was_unknown: bool  # Redis did not know this process
    subscribed: bool  # false after a switch-over, when the subscription is still on the old primary
    wait_ms: int
    engines_version: str
    rerouted: bool = False  # this beat has changed some model's backends
    engines: dict[str, Blob] = field(default_factory=dict)  # by backend, if the version has changed
    refused_fields: dict[str, str] = field(default_factory=dict)  # likewise; with spaces between
    listings: dict[str, Blob] = field(default_factory=dict)  # likewise, by device
    states: dict[str, BackendState] = field(default_factory=dict)
    places: dict[str, _Place] = field(default_factory=dict)  # of the jobs asked about that still wait


class _Rerouted(Struct):
    cursor: str


_REROUTE = script("reroute", _Rerouted)
_HEARTBEAT = script("heartbeat", _News)


class Heartbeat:
    """`on_change` gets the settings with the backends that launchers list, whenever either has changed."""

    def __init__(
        self, store: Store, config: Config, on_change: Callable[["Heartbeat", Config], None]
    ) -> None:
        self._store = store
        self._beat_store = store.with_own_connection()
        self._lock = Semaphore()
        self._engines_version: str | None = None
        self._known_as = ""
        self._reroute_cursor: str | None = None  # set while waiting jobs are being moved to new routes
        self._answered = time.monotonic()
        self._entries: deque[Blob] = deque(maxlen=UNSENT_ENTRIES)
        self._strays: deque[Blob] = deque(maxlen=STRAYS_PER_BEAT)
        self._followed: deque[Ticket] = deque()
        self._left: list[Ticket] = []
        self._leaver: gevent.Greenlet[..., None] | None = None
        self.inbox = Inbox(store)
        self._settings = config
        self._listings: list[Listing] = []
        self._routes = routes_of(with_listings(config, ()))
        self._on_change = on_change
        self._is_stale = True  # the settings or listings have changed since `on_change` was called
        self.engines: dict[str, EngineInfo] = {}
        self._states: dict[str, BackendState] = {}
        self.wait_ms = 0  # a newcomer's, at the slowest model
        self.alive = False
        self._failure: Exception | None = None  # of the last beat
        self.inbox.subscribed.wait(2)
        self.beat()
        self._beater = spawn_vital(self._run)

    def check(self) -> None:
        """Refuse at once while Redis is known to be away, rather than let each request time out."""
        if not (self.alive and self.inbox.web):
            raise unavailable(self._failure)

    def configure(self, config: Config) -> None:
        with self._lock:
            self._settings, self._is_stale = config, True
            self._routes = routes_of(with_listings(config, self._listings))
        self.beat()

    def why_not_loaded(self, backends: Collection[str]) -> str:
        """For a client: why the last load of one of them failed, if it did."""
        with suppress(StoreError):
            for resident in read_residents(self._store, backends).values():
                if resident.phase == "blocked":
                    return NO_ROOM
                if resident.error and resident.phase != "absent":
                    return resident.error
        return ""

    def notice_unloading(self, backends: Collection[str]) -> None:
        """Beat now if one of them has been unloaded since the last beat."""
        with suppress(StoreError):
            residents = read_residents(self._store, backends).values()
            if left := [resident.id for resident in residents if resident.phase != "loaded"]:
                self.beat(unless=lambda: all(self.state_of(id) not in ("ready", "failing") for id in left))

    def notice_recovery(self, backends: Collection[str]) -> None:
        """Beat now if one of them, all down at the last beat, is no longer down."""
        with suppress(StoreError):
            statuses = read_backends(self._store, backends)
            if back := [id for id, status in statuses.items() if status.state != "down"]:
                self.beat(unless=lambda: all(self.state_of(id) != "down" for id in back))

    def state_of(self, backend: str) -> BackendState:
        """As of the last beat."""
        return self._states.get(backend, "unchecked")

    def record(self, entry: LedgerEntry) -> None:
        """Put a failure that the scheduler does not know of in the ledger, at no round trip of its own."""
        unsent = self._strays if entry.stray and not entry.counted else self._entries
        unsent.append(Blob(msgspec.json.encode(entry)))

    def follow(self, ticket: Ticket) -> None:
        """Keep a ticket's place up to date while it waits."""
        self._followed.append(ticket)

    def leave(self, ticket: Ticket) -> None:
        ticket.waiting = False
        self._left.append(ticket)
        if not self._leaver:
            self._leaver = gevent.spawn(self._send_leavers)

    def beat(self, unless: Callable[[], bool] = bool) -> None:
        """`unless` is asked once any beat that is under way has ended, so that a crowd needs only one."""
        with self._lock:
            if unless():
                return
            try:
                if self.inbox.web:
                    routes = self._routes
                    self._send_beat()
                    if self._routes is not routes:  # Redis must know a route before a request takes it
                        self._send_beat()
                    self._answered = time.monotonic()
                self.alive, self._failure = bool(self.inbox.web), None
            except StoreError as error:
                if self.alive:
                    log.warning("Redis does not answer: %s", error)
                self.alive, self._failure = False, error.with_traceback(None)
                if time.monotonic() - self._answered > LEASE_SECONDS - 2:
                    self.inbox.reset("it does not answer")
                    self._answered = time.monotonic()  # one that refuses writes takes a new subscription
            if self._is_stale:
                self._is_stale = False
                self._on_change(self, with_listings(self._settings, self._listings))

    def close(self) -> None:
        self._beater.kill()
        for ticket in list(self.inbox.tickets.values()):
            ticket.fail(SHUTTING_DOWN.error())
            self._left.append(ticket)
        self._send_leavers()
        self.beat()
        self.inbox.close()
        self._beat_store.close()

    def _run(self) -> None:
        while True:
            gevent.sleep(BEAT_SECONDS if self.alive else 0.25)
            self.beat()
            if self.alive:
                self._send_leavers()
                try:
                    cancellation.sweep(self._beat_store)
                except StoreError as error:
                    log.warning("could not sweep: %s", error)

    def _send_beat(self) -> None:
        tickets: list[Ticket] = []
        while self._followed and len(tickets) < PLACES_PER_BEAT:
            if (ticket := self._followed.popleft()).waiting:
                tickets.append(ticket)
        self._followed.extend(tickets)
        web, retired = self.inbox.web, self.inbox.retired[:]
        news = self._beat_store.call(
            _HEARTBEAT,
            web=web,
            retired=retired,
            routes=self._routes,
            engines_version=self._engines_version,
            jobs=[ticket.job for ticket in tickets],
            # Entries are sent at most once: a call that times out may still have run.
            ledger_entries=[
                unsent.popleft()
                for unsent in (self._entries, self._strays)
                for _ in range(min(len(unsent), 10_000))
            ],
        )
        del self.inbox.retired[: len(retired)]
        if news.was_unknown and web == self._known_as:
            self.inbox.reset("it has forgotten this process")
        elif not news.subscribed and web == self.inbox.web:
            self._store.reconnect()
            self.inbox.reset("another server has become the primary")
        self._known_as, self.wait_ms, self._states = web, news.wait_ms, news.states
        if news.engines_version != self._engines_version:
            self._engines_version = news.engines_version
            self.engines = {
                backend: msgspec.structs.replace(
                    msgspec.json.decode(info, type=EngineInfo),
                    refused_fields=tuple(news.refused_fields[backend].split()),
                )
                for backend, info in news.engines.items()
            }
            listings = [decode_listing(listing) for _, listing in sorted(news.listings.items())]
            if listings != self._listings:
                self._listings, self._is_stale = listings, True
                self._routes = routes_of(with_listings(self._settings, listings))
        for ticket in tickets:
            place = news.places.get(ticket.job)
            ticket.waiting = ticket.waiting and place is not None
            ticket.ahead, ticket.wait_ms = (place.ahead, place.wait_ms) if place else (0, 0)
        if news.rerouted:
            self._reroute_cursor = "0"
        while self._reroute_cursor is not None:
            cursor = self._beat_store.call(_REROUTE, cursor=self._reroute_cursor).cursor
            self._reroute_cursor = None if cursor == "0" else cursor

    def _send_leavers(self) -> None:
        while some := self._left[-cancellation.PAGE :]:
            del self._left[-cancellation.PAGE :]
            # Requests under a retired name are cleared up with that name.
            requests = [ticket.request for ticket in some if ticket.web == self.inbox.web]
            try:
                cancellation.leave(self._store, self.inbox.web, requests)
            except StoreError:
                self._left += some
                return
