"""Keeps a few of a batch's lines in the fair queue: enough that a slot never waits, and no more.

Every batch has as many in the queue as any other, so an account's batches share its turns equally.
"""

import time
from collections import deque

import gevent
from gevent.event import Event

from llm_server.api.batch.endpoints import ENDPOINTS
from llm_server.api.batch.journal import Journal
from llm_server.api.batch.plan import Line, Plan
from llm_server.api.drivers import FAULT_ATTEMPTS, is_engine_fault, pauses, will_pass
from llm_server.api.failures import as_gateway_error, openai_shape
from llm_server.config import MIB
from llm_server.generation import Usage
from llm_server.pacing import give_way
from llm_server.pipeline import Pipeline
from llm_server.store.batches import BatchRecord
from llm_server.store.callers import Caller
from llm_server.terms import Delivery

LINES_PER_SLOT = 3
WINDOW_BYTES = 32 * MIB  # of the lines in the queue, unless fewer would leave a slot empty
SAVE_SECONDS = 0.2
# A line is to blame if the engine fails on it so often, and each time has answered others meanwhile.
STRIKES = 3


class Feeder:
    def __init__(self, pipeline: Pipeline, batch: BatchRecord, plan: Plan, journal: Journal) -> None:
        self._pipeline = pipeline
        self._batch = batch
        self._plan = plan
        self._journal = journal
        self._again = deque(journal.unanswered())
        self._running: dict[int, gevent.Greenlet[..., None]] = {}
        self._bytes = 0
        self._slots = 1  # until a line has shown its model
        self._generated = 0
        self._known: Caller | None = None
        self._failure: Exception | None = None
        self._ended = Event()

    def run(self) -> str:
        """Returns why lines are left: "expired", "full", or "" if none are."""
        try:
            self._fill()
            while True:
                self._ended.wait(SAVE_SECONDS)
                self._known = None  # so that a change of tier or models applies
                if self._failure:
                    raise self._failure
                if not self._running:
                    return ""
                if time.time() >= self._batch.expires_at:
                    return "expired"
                if self._journal.unsaved and not self._journal.save():
                    return "full"
        finally:
            self._ended.set()
            gevent.killall(list(self._running.values()))

    def _fill(self) -> None:
        while not self._ended.is_set() and len(self._running) < self._window:
            if self._again:
                index = self._again.popleft()
            elif self._batch.progress.next < self._batch.total:
                index = self._journal.take()
            else:
                break
            self._bytes += self._plan.size(index)
            self._running[index] = gevent.spawn(self._work, index)
        if not self._running:
            self._ended.set()

    @property
    def _window(self) -> int:
        return self._slots * (LINES_PER_SLOT if self._bytes < WINDOW_BYTES else 1)

    def _work(self, index: int) -> None:
        try:
            self._answer(index)
            give_way()  # a line that is refused has waited for nothing
            del self._running[index]
            self._bytes -= self._plan.size(index)
            self._fill()
        except Exception as error:
            self._failure = error
            self._ended.set()

    def _answer(self, index: int) -> None:
        line, faults, strikes, generated = self._plan.line(index), 0, 0, self._generated
        for pause in pauses():
            delivery = Delivery(batch=True)
            try:
                body, usage = self._attempt(line, delivery)
            except Exception as raised:
                error = as_gateway_error(raised)
            else:
                return self._journal.answer(index, line.custom_id, 200, delivery.request_id, body, usage)
            if is_engine_fault(error):
                faults, strikes = faults + 1, strikes + (self._generated > generated)
                generated = self._generated
            if not (
                will_pass(error) or (is_engine_fault(error) and faults < FAULT_ATTEMPTS and strikes < STRIKES)
            ):
                body = openai_shape(error)
                return self._journal.answer(
                    index, line.custom_id, error.status, delivery.request_id, body, Usage()
                )
            time.sleep(pause)
        return None

    def _attempt(self, line: Line, delivery: Delivery) -> tuple[object, Usage]:
        pipeline = self._pipeline
        caller = self._known = self._known or pipeline.callers.by_account(self._batch.account)
        request, render = ENDPOINTS[self._batch.endpoint](line.body, pipeline, caller)
        with pipeline.submit(request, caller, delivery) as reply:
            slots = sum(info.slots for info in pipeline.catalog.known(reply.name).infos)
            self._slots = max(1, min(slots, caller.tier.max_running or slots))
            self._fill()
            body = render(reply)
            self._generated += reply.admitted.cache != "hit"
            return body, reply.usage
