"""One Redis reader for each web process, which feeds all of its clients."""

import logging
import secrets
from contextlib import closing
from typing import NoReturn

import gevent
import msgspec
from gevent.event import Event
from gevent.queue import SimpleQueue

from llm_server.errors import GatewayError
from llm_server.greenlets import spawn_vital
from llm_server.store.connection import TIMEOUT_SECONDS, Store, StoreError, unavailable
from llm_server.store.queue import Failure
from llm_server.store.wire import Channel, pack

log = logging.getLogger(__name__)

# The first byte of a message, as lua/_mail.lua writes it. JSON follows, or a parcel's name.
LAST_EVENTS, FAILURE, PARCEL = b"zxp"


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
        self.messages.put(_failure(error))


def _failure(error: GatewayError) -> bytes:
    return b"x" + msgspec.json.encode(Failure.of(error))


class Inbox:
    """A subscription loses what is sent while it is broken. So when it breaks, every open request fails
    clearly, and the process takes a new name and has Redis clear up after the old one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.web = ""  # empty while there is no subscription
        self.retired: list[str] = []
        self.tickets: dict[bytes, Ticket] = {}
        self.subscribed = Event()
        self._reader = spawn_vital(self._run)

    def open(self, request: str) -> Ticket:
        if not self.web:
            raise unavailable()
        ticket = self.tickets[request.encode()] = Ticket(request, self.web)
        return ticket

    def discard(self, ticket: Ticket) -> None:
        self.tickets.pop(ticket.request.encode(), None)

    def fetch(self, parcel: bytes) -> bytes:
        """The message that a parcel's name stands for."""
        try:
            message: bytes | None = self._store.redis.get(self._store.names.parcel + parcel.decode())
        except StoreError as error:
            return _failure(unavailable(error))
        return message or _failure(unavailable())

    def reset(self, why: str) -> None:
        """Give up the subscription, and with it every open request."""
        if self.web:
            log.warning("lost the subscription to Redis: %s", why)
            self._reader.kill()
            self._reader = spawn_vital(self._run)

    def close(self) -> None:
        self._reader.kill()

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
            for line in channel.reply()[2].split(b"\n"):
                requests, _, message = line.partition(b" ")
                for request in requests.split(b","):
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
