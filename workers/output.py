"""What a running job has written, and how much of it has gone to streams, the event log and the journal."""

import time

import msgspec

from llm_server.generation import Event, Usage, approximate_bytes, compact
from llm_server.scheduler.journal import Progress
from llm_server.scheduler.payload import JobPayload

_encode = msgspec.json.Encoder().encode


class Output:
    """A job that goes on from its journal writes its present choice again, and what Redis has is skipped."""

    def __init__(self, payload: JobPayload, progress: Progress) -> None:
        self.choice = progress.choice
        self.usage = progress.usage  # of the choices before it
        self.raw = progress.raw  # the engine's events for this choice
        self.unsent: list[Event] = []
        self.unlogged: list[Event] = []
        self.unlogged_bytes = 0  # roughly, since the last flush
        self._live, self._whole = payload.live, payload.whole
        self._choice_began = time.monotonic() - progress.ms / 1000
        # Of this choice: the events written, those of them that Redis has, and the raw ones that it has.
        self._written, self._sent, self._logged = 0, progress.sent, progress.logged
        self._journaled = len(self.raw)
        self._pieces = progress.pieces  # of the journal

    @property
    def choice_seconds(self) -> float:
        """For how long this choice has been generating, pauses aside."""
        return time.monotonic() - self._choice_began

    @property
    def can_discard_choice(self) -> bool:
        """Whether nothing of this choice has left the worker."""
        return not (self._sent or self._logged or self._journaled)

    def write(self, event: Event) -> None:
        self._written += 1
        if self._live and self._written > self._sent:
            self.unsent.append(event)
        if self._whole and self._written > self._logged:
            self.unlogged.append(event)
        self.unlogged_bytes += approximate_bytes(event)

    def end_choice(self, usage: Usage) -> None:
        total = self.usage
        self.usage = Usage(
            total.prompt_tokens + usage.prompt_tokens,
            total.completion_tokens + usage.completion_tokens,
            total.cached_tokens + usage.cached_tokens,
        )
        self.choice += 1
        self._begin_choice()

    def discard_choice(self) -> None:
        """It will be written again from its beginning."""
        if self._written:
            del self.unsent[-self._written :], self.unlogged[-self._written :]
        self._begin_choice()

    def take_unsent(self) -> tuple[bytes, bytes]:
        """The events for streams, and the journal piece that must reach Redis with them."""
        events, self.unsent = self.unsent, []
        self._sent = max(self._sent, self._written)
        return _encode(events), self._journal_piece()

    def take_unlogged(self) -> tuple[bytes | None, bytes]:
        """The next piece of the event log, if there is one, and the journal piece that goes with it."""
        events, self.unlogged = self.unlogged, []
        self._logged = max(self._logged, self._written)
        return _encode(compact(events)) if events else None, self._journal_piece()

    def last_events(self) -> tuple[bytes, bytes]:
        """Those that streams, and the event log, still lack when the reply is whole."""
        return _encode(self.unsent), _encode(compact(self.unlogged))

    def _begin_choice(self) -> None:
        self.raw = []
        self._written = self._sent = self._logged = self._journaled = 0
        self._choice_began = time.monotonic()

    def _journal_piece(self) -> bytes:
        new, self._journaled = self.raw[self._journaled :], len(self.raw)
        ms = int(1000 * self.choice_seconds)
        self._pieces += 1
        return _encode(Progress(self.choice, self.usage, self._sent, self._logged, ms, new, self._pieces))
