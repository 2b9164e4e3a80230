"""One attempt at a job while it runs: where it runs, how its engine is doing, and how it ended."""

import math
import time
from typing import Any, Protocol

import gevent

from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Done, Event, Placement, Prefix, Usage
from llm_server.scheduler.failures import WORKER_LOST, Failure
from llm_server.scheduler.job import Offer
from llm_server.scheduler.journal import Progress
from llm_server.scheduler.leases import Address, Claim, Outcome, SlotCache
from llm_server.scheduler.payload import JobPayload
from llm_server.store.pieces import PIECE_BYTES
from workers.health import BackendMonitor
from workers.output import Output
from workers.pace import Pace

HELD_BACK_EVENTS = 4  # a stream that gets this far on a doubtful backend is let through


class Stopped(BaseException):
    """Raised inside a job to end it, with the GatewayError that its clients get."""


class CannotContinue(GatewayError):
    """This backend cannot go on with a reply that has begun. With `anywhere`, no other could either."""

    def __init__(self, *, anywhere: bool = False) -> None:
        self.anywhere = anywhere
        message = "The reply was interrupted, and no engine that is up can continue it. Try again."
        super().__init__(503, "reply_interrupted", message, retry_after=1)


class Sender(Protocol):
    """What a run asks of the Outbox."""

    def notify(self, run: "Run") -> None: ...

    def flush(self, run: "Run") -> None: ...


class Run:
    def __init__(self, payload: JobPayload, claim: Claim, monitor: BackendMonitor, sender: Sender) -> None:
        self.payload = payload
        self.lease = lease = claim.lease
        self.monitor = monitor
        self.backend, self.info = monitor.current
        self.slot_cache = lease.slot_cache  # what the slot holds now
        self.reuse = ""  # where the slot's prefix came from, if it was restored
        self.cached_at_start: int | None = None  # known if a prefix was read ahead of the present call
        self.greenlet: Any = None  # its slot's, while the job's code runs there

        self.resumed = claim.progress is not None
        self.output = Output(
            payload, claim.progress or Progress(lease.assignment.choices_start, Usage(), 0, 0, 0, [])
        )
        self.choices_end = lease.assignment.choices_end or len(payload.work.calls) * payload.work.n
        # Of the present call's prompt. If its choice has begun, the last names it with the reply so far.
        self.prefixes = payload.prefixes if self.output.choice < payload.work.n else ()
        if self.output.raw and lease.assignment.paused_prefix:
            self.prefixes += (lease.assignment.paused_prefix,)
        self.address: Address | None = None
        self.done = False
        self.broken = False  # a write to Redis has failed, so nothing more may follow it
        self._sender = sender
        self._holding_back = lease.caution.hold_back_ms > 0

        self.started = time.monotonic()
        self.first_token_ms: int | None = None
        self.calling = False  # the present choice has been sent to the engine
        self.continues = False  # an earlier attempt began the present choice
        self.choice_finished = False  # only its usage is still to come
        self.events_heard = 0  # from its engine
        self.pace = Pace()
        self.may_stall = True  # until a stall has been reported, or its engine calls are over
        self._heard_at = self.started
        self._longest_silence = 0.0

        self.offer: Offer | None = None  # the last that was made to the scheduler
        self.reported_at = self.started + 1  # so that a short job costs no report
        self.pause_wanted = False  # by the scheduler
        self.paused = False
        self.paused_prefix: Prefix | None = None
        self.resume_ms: int | None = (
            None  # what going on after a pause, and preparing for the next, has taken
        )
        self.not_continued_after: set[type] = set()  # the kinds of event from which its engine cannot go on

    @property
    def choices_left(self) -> int:
        return self.choices_end - self.output.choice

    def place(self) -> Placement:
        """Where the next engine call runs. Until it answers, nobody knows what the slot holds."""
        scope = self.payload.scope
        placement = Placement(self.lease.slot, self.slot_cache.scope == scope, scope)
        self.slot_cache, self.calling = SlotCache(), True
        return placement

    def own_usage(self, usage: Usage) -> Usage:
        """A call's usage, in which a prefix that this job has read ahead of the call is not cached."""
        if self.cached_at_start is None:
            return usage
        cached = min(usage.cached_tokens, self.cached_at_start)
        return Usage(usage.prompt_tokens, usage.completion_tokens, cached)

    def note_progress(self) -> None:
        """The engine has sent something."""
        now = self.monitor.heard_at = time.monotonic()
        self._longest_silence = max(self._longest_silence, now - self._heard_at)
        self.events_heard, self._heard_at = self.events_heard + 1, now
        self.pace.note_event(now)

    def write(self, event: Event) -> None:
        if self.first_token_ms is None:
            self.first_token_ms = round((time.monotonic() - self.started) * 1000)
        output = self.output
        output.write(event)
        if output.unsent:
            self._holding_back = self._holding_back and len(output.unsent) < HELD_BACK_EVENTS
            if not self._holding_back:
                self._sender.notify(self)
        if output.unlogged_bytes >= PIECE_BYTES and not self.done:
            self.flush()

    def flush(self) -> None:
        self.output.unlogged_bytes, self._holding_back = 0, False
        if self.output.unsent:
            self._sender.notify(self)
        self._sender.flush(self)

    def end_choice(self, usage: Usage) -> None:
        # A journal that has gone on to the next choice can no longer give this one's events to the log.
        ends_reply = self.choices_left == 1 and not self.lease.assignment.is_part
        if self.payload.live and self.payload.whole and not ends_reply:
            self.flush()
        self.output.end_choice(usage)
        self.calling = self.choice_finished = False
        self.cached_at_start = None
        self.prefixes = self.payload.prefixes if self.output.choice < self.payload.work.n else ()

    def complete(self) -> None:
        self.done = True
        if not self.lease.assignment.is_part:
            self.write(Done(self.output.usage))

    def end_hold_back_if_due(self, now: float) -> None:
        if not (self._holding_back and self.output.unsent and self.greenlet):
            return
        if 1000 * (now - self.started) - (self.first_token_ms or 0) > self.lease.caution.hold_back_ms:
            self._holding_back = False
            self._sender.notify(self)

    def stop(self, error: GatewayError | None = None) -> None:
        """Close the connection to the engine, which stops it."""
        gevent.get_hub().loop.run_callback(self._interrupt, error or WORKER_LOST.error())

    def usage_so_far(self) -> Usage:
        """With an estimate for the choice under way, since an engine counts only at the end of a call."""
        usage, raw, work = self.output.usage, self.output.raw, self.payload.work
        if not (self.calling or raw):
            return usage
        number, repeat = divmod(self.output.choice, work.n)
        prompt = 0
        if not repeat:  # choices after a call's first read nothing anew
            lengths = [len(call.prompt) or sum(map(len, call.documents)) or 1 for call in work.calls]
            prompt = math.ceil(self.payload.prompt_tokens * lengths[number] / sum(lengths))
        return Usage(usage.prompt_tokens + prompt, usage.completion_tokens + len(raw), usage.cached_tokens)

    def _slot_held_documents(self, usage: Usage) -> bool:
        """Whether the engine reused most of the prompt's document cache. Prefixes' sizes are estimates."""
        documents, prefixes = self.payload.documents, self.payload.prefixes
        if not documents:
            return False
        share = prefixes[documents.prefixes - 1].tokens / max(prefixes[-1].tokens, 1)
        return 2 * usage.cached_tokens > share * usage.prompt_tokens

    def outcome(self, error: GatewayError | None) -> Outcome:
        refused = error and error.status == 400 and not self.output.raw
        usage = self.output.usage if refused else self.usage_so_far()
        outcome = Outcome(
            usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, str(self.slot_cache)
        )
        outcome.first, outcome.resume_ms = self.first_token_ms, self.resume_ms
        outcome.reuse = self.reuse or ("document" if self._slot_held_documents(usage) else "")
        if self._longest_silence > 1:
            outcome.longest_silence = round(1000 * self._longest_silence)
        if self.paused and not error:
            outcome.paused, outcome.choices_left = True, self.choices_left
            outcome.paused_prefix = self.paused_prefix
        if error:
            error.backend = self.monitor.id
            outcome.failure = Failure.of(error)
        if isinstance(error, EngineError):
            outcome.fault, outcome.detail = "down" if error.down else "backend", error.detail
        elif isinstance(error, CannotContinue):
            outcome.fault, outcome.cannot_continue = "unfit", error.anywhere
        elif error and error.code == WORKER_LOST.code:
            outcome.fault = "worker"
        return outcome

    def _interrupt(self, error: GatewayError) -> None:
        # Once only, so that its clean-up runs whole. And never after its end, when the slot has another job.
        greenlet, self.greenlet = self.greenlet, None
        if greenlet is not None:
            greenlet.throw(Stopped(error))
