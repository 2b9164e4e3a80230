"""A web process's heartbeat: it keeps the process's requests alive and brings back what has changed."""

import logging
import time
from collections import deque

import gevent
import msgspec
from gevent.lock import Semaphore
from msgspec import Struct

from llm_server.errors import GatewayError
from llm_server.generation import EngineInfo
from llm_server.greenlets import spawn_vital
from llm_server.store.connection import LEASE_SECONDS, Store, StoreError, unavailable
from llm_server.store.inbox import Inbox, Ticket
from llm_server.store.ledger import Entry
from llm_server.store.queue import sweep
from llm_server.store.routes import Route

log = logging.getLogger(__name__)

PLACES_PER_BEAT = 200  # so that a long queue costs Redis no more than a short one
UNSENT_ENTRIES = 100_000


class Pulse(Struct):
    web: str
    retired: list[str]
    routes: dict[str, Route]
    version: str
    jobs: list[str]


class Presence:
    def __init__(self, store: Store, routes: dict[str, Route]) -> None:
        self._store = store
        self._own = store.apart()
        self._lock = Semaphore()
        self._version = "?"
        self._known_as = ""
        self._answered = time.monotonic()
        self._entries: deque[bytes] = deque(maxlen=UNSENT_ENTRIES)
        self._followed: deque[Ticket] = deque()
        self._left: list[Ticket] = []
        self._leaver: gevent.Greenlet[..., None] | None = None
        self.inbox = Inbox(store)
        self.routes = routes
        self.engines: dict[str, EngineInfo] = {}
        self.wait_ms = 0  # a newcomer's, at the slowest model
        self.alive = False
        self.inbox.subscribed.wait(2)
        self.beat()
        self._heart = spawn_vital(self._run)

    def check(self) -> None:
        """Refuse at once while Redis is known to be away, rather than let each request time out."""
        if not self.alive:
            raise unavailable()

    def record(self, entry: Entry) -> None:
        """Put a request that never reached the queue in the ledger, at no round trip of its own."""
        self._entries.append(msgspec.json.encode(entry))

    def follow(self, ticket: Ticket) -> None:
        """Keep a ticket's place up to date while it waits."""
        self._followed.append(ticket)

    def leave(self, ticket: Ticket) -> None:
        ticket.waiting = False
        self._left.append(ticket)
        if not self._leaver:
            self._leaver = gevent.spawn(self._send_leavers)

    def beat(self) -> None:
        with self._lock:
            try:
                if self.inbox.web:
                    self._pulse()
                    self._answered = time.monotonic()
                self.alive = bool(self.inbox.web)
            except StoreError as error:
                if self.alive:
                    log.warning("Redis does not answer: %s", error)
                self.alive = False
                if time.monotonic() - self._answered > LEASE_SECONDS - 2:
                    self.inbox.reset("it does not answer")

    def close(self) -> None:
        self._heart.kill()
        for ticket in list(self.inbox.tickets.values()):
            ticket.fail(
                GatewayError(503, "shutting_down", "The server is stopping. Try again.", retry_after=1)
            )
            self._left.append(ticket)
        self._send_leavers()
        self.beat()
        self.inbox.close()
        self._own.close()

    def _run(self) -> None:
        while True:
            gevent.sleep(1 if self.alive else 0.25)
            self.beat()
            if self.alive:
                self._send_leavers()
                try:
                    sweep(self._own)
                except StoreError as error:
                    log.warning("could not sweep: %s", error)

    def _pulse(self) -> None:
        tickets: list[Ticket] = []
        while self._followed and len(tickets) < PLACES_PER_BEAT:
            if (ticket := self._followed.popleft()).waiting:
                tickets.append(ticket)
        self._followed.extend(tickets)
        # Entries are sent at most once: a call that times out may still have run.
        entries = [self._entries.popleft() for _ in range(min(len(self._entries), 10_000))]
        retired = self.inbox.retired[:]
        pulse = Pulse(self.inbox.web, retired, self.routes, self._version, [ticket.job for ticket in tickets])
        new, version, engines, self.wait_ms, places = self._own.run(
            "pulse", msgspec.json.encode(pulse), *entries
        )
        del self.inbox.retired[: len(retired)]
        if new and pulse.web == self._known_as:
            self.inbox.reset("it has forgotten this process")
        self._known_as = pulse.web
        if version.decode() != self._version:
            self._version = version.decode()
            self.engines = {
                backend.decode(): msgspec.json.decode(info, type=EngineInfo)
                for backend, info in zip(engines[::2], engines[1::2], strict=True)
            }
        for ticket, ahead, wait_ms in zip(tickets, places[::2], places[1::2], strict=True):
            ticket.waiting = ticket.waiting and ahead >= 0
            ticket.ahead, ticket.wait_ms = max(ahead, 0), wait_ms

    def _send_leavers(self) -> None:
        while self._left:
            some = self._left[-200:]
            del self._left[-200:]
            # Requests under a retired name are cleared up with that name.
            requests = [ticket.request for ticket in some if ticket.web == self.inbox.web]
            try:
                self._store.run("leave", self.inbox.web, *requests)
            except StoreError:
                self._left += some
                return
