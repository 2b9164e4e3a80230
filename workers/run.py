"""One job while it runs: where it runs, what it has written, and how it ended."""

import time
from collections.abc import Callable
from typing import Any

import gevent

from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Done, Event, Placement, Usage
from llm_server.store.leases import Address, Hold, Lease, Outcome
from llm_server.store.orders import Order
from llm_server.store.queue import Failure
from workers.health import Engine

WORKER_LOST = "worker_lost"


def worker_lost() -> GatewayError:
    return GatewayError(
        503, WORKER_LOST, "The worker stopped before the reply was whole. Try again.", retry_after=1
    )


class Stopped(BaseException):
    """Raised inside a job to end it, with the GatewayError that its clients get."""


class Run:
    def __init__(self, order: Order, lease: Lease, engine: Engine, notify: Callable[["Run"], None]) -> None:
        self.order = order
        self.lease = lease
        self.engine = engine
        self.backend, self.info = engine.current
        self.hold = lease.hold  # what the slot holds now
        self.reuse = ""  # where the slot's prefix came from, if it was restored
        self.usage = Usage()  # of the engine calls that have ended
        self.pieces: int | None = None  # written by the engine call under way, if there is one
        self.address: Address | None = None
        self.unsent: list[Event] = []
        self.events: list[Event] = []  # all of them, if the order wants them whole
        self.first_token_ms: int | None = None
        self.done = False
        self.broken = False  # some of its events may have been lost
        self.greenlet: Any = None  # its slot's, while the job's code runs there
        self._notify = notify
        self._started = time.monotonic()

    def place(self) -> Placement:
        """Where the next engine call runs. Until it answers, nobody knows what the slot holds."""
        scope = self.order.scope
        placement = Placement(self.lease.slot, self.hold.scope == scope, scope)
        self.hold, self.pieces = Hold(), 0
        return placement

    def write(self, event: Event) -> None:
        if self.first_token_ms is None:
            self.first_token_ms = round((time.monotonic() - self._started) * 1000)
        if self.order.whole:
            self.events.append(event)
        if self.order.live:
            self.unsent.append(event)
            self._notify(self)

    def complete(self) -> None:
        self.done = True
        self.write(Done(self.usage))

    def check_time(self, now: float) -> None:
        if now - self._started > (seconds := self.engine.config.limits.max_generation_seconds):
            message = f"The reply was not whole after {seconds:g} s (max_generation_seconds)."
            self.stop(GatewayError(504, "generation_timeout", message))

    def stop(self, error: GatewayError | None = None) -> None:
        """Close the connection to the engine, which stops it."""
        gevent.get_hub().loop.run_callback(self._interrupt, error or worker_lost())

    def outcome(self, error: GatewayError | None) -> Outcome:
        usage = self.usage
        outcome = Outcome(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, str(self.hold))
        outcome.first, outcome.reuse = self.first_token_ms, self.reuse
        if error:
            outcome.failure = Failure.of(error)
        if isinstance(error, EngineError):
            outcome.prompt = outcome.completion = outcome.cached = 0  # not the account's fault
            outcome.fault, outcome.detail = "down" if error.down else "backend", error.detail
        elif error and self.pieces is not None and (self.pieces or error.status != 400):
            # The engine gives no count for a call that was stopped, yet its work is the account's.
            outcome.prompt = max(outcome.prompt, self.order.prompt_tokens)
            outcome.completion += self.pieces
        if error and error.code == WORKER_LOST:
            outcome.fault = "worker"
        return outcome

    def _interrupt(self, error: GatewayError) -> None:
        # Once only, so that its clean-up runs whole. And never after its end, when the slot has another job.
        greenlet, self.greenlet = self.greenlet, None
        if greenlet is not None:
            greenlet.throw(Stopped(error))
