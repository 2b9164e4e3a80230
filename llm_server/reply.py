"""A reply as it arrives. A hit, a shared generation and one's own are all read the same way."""

from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty
from typing import Any

import gevent
import msgspec
from msgspec import Struct

from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import Done, Event, Result, Usage, collect
from llm_server.store.admission import Admitted
from llm_server.store.inbox import FAILURE, LAST_EVENTS, PARCEL, Ticket
from llm_server.store.presence import Presence
from llm_server.store.queue import Failure

SQUEEZES = 5  # how often a prompt is cut further for an engine that cannot count

_decode_events = msgspec.json.Decoder(list[Event]).decode


class Entered(Struct, frozen=True):
    ticket: Ticket
    admitted: Admitted
    trimmed: int
    entry: str = ""  # in the response cache, if the request alone decides it


class Waiting(Struct, frozen=True):
    """Nothing has come for a while. `ahead` is None once the request has a slot."""

    ahead: int | None
    seconds: float


class Reply:
    """Close it when done with it, or use it in a `with`: one that is closed early gives up its place or slot.

    Reading raises GatewayError if the reply fails, so events that end without an error are whole.
    """

    def __init__(
        self, name: str, model: str, presence: Presence, enter: Callable[[int], Entered], may_trim: bool
    ) -> None:
        self.name = name  # the model's configured name
        self.model = model  # the name to put in the reply
        self.usage = Usage()
        self._presence = presence
        # For another try with a shorter prompt. It holds the request, and goes when the first events come.
        self._retry = enter if may_trim else None
        self._squeeze = 0
        self._ready: deque[list[Event]] = deque()
        self._interruption: GatewayError | None = None
        self._begin(enter(0))

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, seconds: float | None) -> bool:
        """Wait until there are events to read or the reply has ended. Returns False if the time ran out."""
        while not self._ready and self._open:
            try:
                message = self._ticket.messages.get(timeout=seconds)
            except Empty:
                return False
            if not message:  # a tick
                return False
            if message[0] == PARCEL:
                message = self._presence.inbox.fetch(message[1:])
            if message[0] == FAILURE:
                self._fail(msgspec.json.decode(message[1:], type=Failure).error())
            else:
                self._take(message[1:], last=message[0] == LAST_EVENTS)
        return True

    def batches(self, patience: float | None = None) -> Iterator[list[Event] | Waiting]:
        """The events as they come, and a Waiting after each `patience` seconds without any."""
        # A timer for each wait would be made and cancelled for every token, so one ticks throughout.
        timer: Any = None
        quiet = True
        try:
            if patience and self._open:
                timer = gevent.get_hub().loop.timer(patience, patience)
                timer.start(self._tick)
            while self._ready or self._open:
                if self.wait(None):
                    quiet = False
                    yield self._ready.popleft()
                elif quiet:
                    yield self.waiting
                else:
                    quiet = True
        finally:
            if timer is not None:
                timer.close()

    def collect(self) -> Result:
        return collect([event for batch in self.batches() if isinstance(batch, list) for event in batch])

    @property
    def waiting(self) -> Waiting:
        ticket = self._ticket
        return Waiting(ticket.ahead if ticket.waiting else None, ticket.wait_ms / 1000)

    def follow_place(self) -> None:
        """Keep `waiting` up to date."""
        if self._ticket.waiting:
            self._presence.follow(self._ticket)

    def interrupt(self, error: GatewayError) -> None:
        """Make whoever is reading raise `error`. Another greenlet or an event loop callback may call this."""
        self._interruption = error
        if self._open:
            self._ticket.fail(error)
            self._presence.leave(self._ticket)

    def close(self) -> bool:
        """Returns whether that cut the reply short."""
        was_open = self._open
        if was_open:
            self._presence.leave(self._ticket)
            self._end()
        return was_open

    def _tick(self) -> None:
        if self._ticket.messages.empty():
            self._ticket.messages.put(b"")

    def _begin(self, entered: Entered) -> None:
        self._ticket, self.admitted, self.trimmed = entered.ticket, entered.admitted, entered.trimmed
        self.entry = entered.entry
        self._open = True
        for events in self.admitted.backlog:
            self._take(events, last=self.admitted.cache == "hit")
        if self._interruption:
            self.interrupt(self._interruption)

    def _take(self, encoded: bytes, *, last: bool) -> None:
        events = _decode_events(encoded)
        self._ready.append(events)
        self._retry = None
        if last:
            self._end()
            if isinstance(events[-1], Done):
                self.usage = events[-1].usage

    def _fail(self, error: GatewayError) -> None:
        self._end()
        if error.code == CONTEXT_EXCEEDED and self._retry and self._squeeze < SQUEEZES:
            self._squeeze += 1
            try:
                return self._begin(self._retry(self._squeeze))
            except GatewayError as refusal:
                error = refusal
        raise error

    def _end(self) -> None:
        self._open = self._ticket.waiting = False
        self._presence.inbox.discard(self._ticket)
