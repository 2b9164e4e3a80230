"""One subscription to Redis for each web process, which feeds all of its clients."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing
from typing import NoReturn

import gevent
import msgspec
from gevent.event import Event
from gevent.queue import SimpleQueue

from llm_server.errors import GatewayError
from llm_server.runtime.greenlets import spawn_vital
from llm_server.scheduler import messages, scripts
from llm_server.scheduler.failures import Failure
from llm_server.scheduler.job import EventLog
from llm_server.store.connection import TIMEOUT_SECONDS, Store, StoreError, unavailable
from llm_server.store.multiplexer import Channel, pack
from llm_server.store.pieces import read_pieces

log = logging.getLogger(__name__)

_LAST_EVENTS, _FAILURE, _STORED = map(ord, (scripts.LAST_EVENTS, scripts.FAILURE, scripts.STORED))
_LOG_AND_LAST_EVENTS = ord(scripts.LOG_AND_LAST_EVENTS)


class Ticket:
    """One request's place in the queue, and the messages that have come for it."""

    __slots__ = ("ahead", "job", "messages", "request", "wait_ms", "waiting", "web")

    def __init__(self, request: str, web: str) -> None:
        self.request = request
        self.web = web
        self.job = ""
        self.waiting = False
        self.ahead = 0
        self.wait_ms = 0
        self.messages: SimpleQueue[bytes] = SimpleQueue()

    def fail(self, error: GatewayError) -> None:
        self.messages.put(scripts.FAILURE.encode() + msgspec.json.encode(Failure.of(error)))


class Inbox:
    """A subscription loses what is sent while it is broken. So when it breaks, every open request fails
    clearly, and the process takes a new name and has Redis clear up after the old one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.web = ""  # empty while there is no subscription
        self.retired: list[str] = []
        self.tickets: dict[str, Ticket] = {}
        self.subscribed = Event()
        self._reader = spawn_vital(self._run)

    def open(self, request: str) -> Ticket:
        if not self.web:
            raise unavailable()
        ticket = self.tickets[request] = Ticket(request, self.web)
        return ticket

    def discard(self, ticket: Ticket) -> None:
        self.tickets.pop(ticket.request, None)

    def read(self, message: bytes) -> tuple[EventLog | None, bytes, bool]:
        """Any log that precedes a message's events, those events as JSON, and whether they are the last.

        Raises the error of a failure.
        """
        if message[0] == _STORED:
            message = self._fetch(message[1:].decode())
        if message[0] == _FAILURE:
            raise msgspec.json.decode(message[1:], type=Failure).error()
        if message[0] == _LOG_AND_LAST_EVENTS:
            event_log, _, events = message[1:].partition(b" ")
            return msgspec.json.decode(event_log, type=EventLog), events, True
        return None, message[1:], message[0] == _LAST_EVENTS

    def read_log(self, event_log: EventLog) -> Iterator[bytes]:
        """Its pieces, each some events as JSON. Redis keeps them for a request until that leaves."""
        try:
            yield from read_pieces(
                self._store, self._store.names.event_log + event_log.name, event_log.pieces
            )
        except StoreError as error:
            raise unavailable(error) from error

    def reset(self, why: str) -> None:
        """Give up the subscription, and with it every open request."""
        if self.web:
            log.warning("lost the subscription to Redis: %s", why)
            self._reader.kill()
            self._reader = spawn_vital(self._run)

    def close(self) -> None:
        self._reader.kill()

    def _fetch(self, name: str) -> bytes:
        try:
            message: bytes | None = self._store.redis.get(self._store.names.large_message + name)
        except StoreError as error:
            raise unavailable(error) from error
        if not message:
            raise unavailable()
        return message

    def _run(self) -> None:
        while True:
            try:
                with closing(Channel(self._store.redis.connection_pool)) as channel:
                    self._listen(channel)
            except (StoreError, OSError) as error:
                if self.web:
                    log.warning("lost the subscription to Redis: %s", error)
            finally:
                self._retire()
            gevent.sleep(0.25)

    def _listen(self, channel: Channel) -> NoReturn:
        web = secrets.token_hex(8)
        with gevent.Timeout(TIMEOUT_SECONDS, TimeoutError):
            channel.send(pack(("SUBSCRIBE", self._store.names.inbox + web)))
            if isinstance(reply := channel.reply(), Exception):
                raise reply
        self.web = web
        self.subscribed.set()
        tickets = self.tickets
        while True:
            for request, message in messages.unpack(channel.reply()[2]):
                if ticket := tickets.get(request):
                    ticket.waiting = False
                    ticket.messages.put(message)

    def _retire(self) -> None:
        self.subscribed.clear()
        if self.web:
            self.retired.append(self.web)
        self.web = ""
        for ticket in self.tickets.values():
            ticket.fail(unavailable())
