"""A reply as it arrives. A hit, a shared generation and one's own are all read the same way."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from queue import Empty
from typing import Any

import gevent
import msgspec
from msgspec import Struct

from llm_server.errors import CONTEXT_EXCEEDED, PREFERENCE_REFUSED, GatewayError
from llm_server.generation import Done, Event, Result, Usage, collect
from llm_server.pipeline.catalog import Model
from llm_server.prompt.prepare import Prepared
from llm_server.scheduler.admission import Admitted
from llm_server.scheduler.failures import MODEL_LOADED, SHUTTING_DOWN
from llm_server.scheduler.heartbeat import Heartbeat
from llm_server.scheduler.inbox import Ticket
from llm_server.scheduler.job import EventLog
from llm_server.store.connection import unavailable

MAX_OVERFLOW_RETRIES = 5  # how often a prompt is cut further for an engine that cannot count

# The scheduler does not record an overflow, which may be tried again, and never learns of the other two.
_UNRECORDED = (CONTEXT_EXCEEDED, SHUTTING_DOWN.code, unavailable().code)

_decode_events = msgspec.json.Decoder(list[Event]).decode


class Attempt(Struct, frozen=True):
    """One admission of a request."""

    ticket: Ticket
    admitted: Admitted
    trimmed: int  # messages dropped
    prepared: Prepared | None  # only if the Delivery keeps the prompt
    ignored_fields: str = ""


class Retry(Struct, frozen=True):
    """Admits a request again, given how often it has been too long and which preferences were refused."""

    admit: Callable[[int, Collection[str]], Attempt]
    may_trim: bool


class Waiting(Struct, frozen=True):
    """Nothing has come for a while. `ahead` is None once the request has a slot."""

    ahead: int | None
    seconds: float
    for_load: bool = False  # it waits for its model to be loaded


class Reply:
    """Close it when done with it, or use it in a `with`: one that is closed early gives up its place or slot.

    Reading raises GatewayError if the reply fails, so events that end without an error are whole.
    """

    def __init__(
        self,
        served_by: Model,
        model: str,
        heartbeat: Heartbeat,
        attempt: Attempt,
        retry: Retry | None,
    ) -> None:
        self._served_by = served_by
        self.name = served_by.name  # the model's configured name
        self.model = model  # the name to put in the reply
        self.is_fallback = False  # the model that was asked for has no engine up
        self.usage = Usage()
        self._heartbeat = heartbeat
        self._retry = retry  # it holds the whole request, so it is dropped when the first events come
        self._overflow_retries = 0
        self._refused: tuple[str, ...] = ()
        self._ready: deque[list[Event]] = deque()
        self._holds_log = False
        self._catching_up: Iterator[tuple[bytes, bool]] | None = None  # read before any further message
        self._interruption: GatewayError | None = None
        self._begin(attempt)

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, seconds: float | None) -> bool:
        """Wait until there are events to read or the reply has ended. Returns False if the time ran out."""
        while not self._ready and self._open:
            if self._catching_up:
                self._catch_up(self._catching_up)
                continue
            try:
                message = self._ticket.messages.get(timeout=seconds)
            except Empty:
                return False
            if not message:  # the keep-alive timer's
                return False
            try:
                log, events, last = self._heartbeat.inbox.read(message)
            except GatewayError as error:
                self._fail(error)
            else:
                if log:
                    self._follow_log(log, [events], last=last)
                else:
                    self._take(events, last=last)
        return True

    def batches(self, keepalive_seconds: float | None = None) -> Iterator[list[Event] | Waiting]:
        """The events as they come, and a Waiting after each `keepalive_seconds` seconds without any."""
        # A timer for each wait would be made and cancelled for every token, so one ticks throughout.
        timer: Any = None
        quiet = True
        try:
            if keepalive_seconds and self._open:
                timer = gevent.get_hub().loop.timer(keepalive_seconds, keepalive_seconds)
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
    def request_id(self) -> str:
        return self._ticket.request

    @property
    def waiting(self) -> Waiting:
        ticket = self._ticket
        return Waiting(
            ticket.ahead if ticket.waiting else None, ticket.wait_ms / 1000, self._served_by.is_cold
        )

    def follow_place(self) -> None:
        """Keep `waiting` up to date."""
        if self._ticket.waiting:
            self._heartbeat.follow(self._ticket)

    def interrupt(self, error: GatewayError) -> None:
        """Make whoever is reading raise `error`. Another greenlet or an event loop callback may call this."""
        self._interruption = error
        if self._open:
            self._ticket.fail(error)
            self._heartbeat.leave(self._ticket)

    def close(self) -> bool:
        """Returns whether that cut the reply short."""
        was_open = self._open
        if was_open:
            self._end(leave=True)
        return was_open

    def _tick(self) -> None:
        if self._ticket.messages.empty():
            self._ticket.messages.put(b"")

    def _begin(self, attempt: Attempt) -> None:
        self._ticket, self.admitted = attempt.ticket, attempt.admitted
        self.trimmed, self.prepared = attempt.trimmed, attempt.prepared
        self.ignored_fields = attempt.ignored_fields
        self._open = True
        is_hit = self.admitted.cache == "hit"
        if self.admitted.log:
            self._follow_log(self.admitted.log, self.admitted.backlog, last=is_hit)
        else:
            for events in self.admitted.backlog:
                self._take(events, last=is_hit)
        if self._interruption:
            self.interrupt(self._interruption)

    def _follow_log(self, log: EventLog, after: Sequence[bytes], *, last: bool) -> None:
        """The next events are those of the log, fetched only as fast as they are read, and then `after`."""
        self._holds_log, self._retry = True, None
        pieces = ((piece, False) for piece in self._heartbeat.inbox.read_log(log))
        self._catching_up = chain(pieces, [(events, last) for events in after])

    def _catch_up(self, source: Iterator[tuple[bytes, bool]]) -> None:
        try:
            piece = next(source, None)
        except GatewayError as error:
            return self._fail(self._interruption or error)  # an interruption lets go of the log
        if piece:
            self._take(piece[0], last=piece[1])
        else:
            self._catching_up = None
        return None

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
        error.recorded = error.code not in _UNRECORDED
        if self._retry and self._learn_from(error, self._retry):
            try:
                return self._begin(self._retry.admit(self._overflow_retries, self._refused))
            except GatewayError as refusal:
                error = refusal
        raise error

    def _learn_from(self, error: GatewayError, retry: Retry) -> bool:
        """Note what the next attempt must do differently. False if nothing would help."""
        if error.code == MODEL_LOADED.code:
            return True
        if error.code == PREFERENCE_REFUSED:  # each names a field that was sent, so they come to an end
            self._refused += tuple((error.param or "").split())
            return True
        if (
            error.code == CONTEXT_EXCEEDED
            and retry.may_trim
            and self._overflow_retries < MAX_OVERFLOW_RETRIES
        ):
            self._overflow_retries += 1
            return True
        return False

    def _end(self, *, leave: bool = False) -> None:
        if leave or self._holds_log:
            self._heartbeat.leave(self._ticket)
        self._open = self._ticket.waiting = False
        self._heartbeat.inbox.discard(self._ticket)
