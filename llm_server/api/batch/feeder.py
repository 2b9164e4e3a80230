"""Keeps a few of a batch's lines in the fair queue: enough that a slot never waits, and no more.

Every batch has as many in the queue as any other, so an account's batches share its turns equally.
"""

import time
from collections import deque

import gevent
from gevent.event import Event

from llm_server.accounts.callers import Caller
from llm_server.api.batch.endpoints import ENDPOINTS
from llm_server.api.batch.journal import Journal
from llm_server.api.batch.plan import Line, Plan
from llm_server.api.causes import FailedRequest, report_failure
from llm_server.api.drivers import FAULT_ATTEMPTS, backoff_delays, is_engine_fault, is_transient
from llm_server.api.failures import as_gateway_error, openai_shape
from llm_server.config import MIB
from llm_server.errors import GatewayError
from llm_server.generation import Usage
from llm_server.pipeline.admission import Delivery
from llm_server.pipeline.core import Pipeline
from llm_server.records.batches import BatchRecord
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.free_space import require_room

LINES_PER_SLOT = 3
WINDOW_BYTES = 32 * MIB  # the total size of queued lines, past which only one line per slot is queued
SAVE_SECONDS = 0.2
# A line fails for good after this many engine faults between which the engine answered other lines.
STRIKES = 3


class Feeder:
    def __init__(self, pipeline: Pipeline, batch: BatchRecord, plan: Plan, journal: Journal) -> None:
        self._pipeline = pipeline
        self._batch = batch
        self._plan = plan
        self._journal = journal
        self._resumed = deque(journal.unanswered())
        self._running: dict[int, gevent.Greenlet[..., None]] = {}
        self._bytes = 0
        self._slots = 1  # until the first submitted line tells us the model's slots
        self._generated = 0
        self._caller: Caller | None = None
        self._failure: Exception | None = None
        self._ended = Event()

    def run(self) -> str:
        """Returns why the batch stopped early, "expired" or "full" (file quota), or "" if every line ran."""
        try:
            self._fill()
            while True:
                self._ended.wait(SAVE_SECONDS)
                self._caller = None  # look the account up again, so that a change of tier or models applies
                if self._failure:
                    raise self._failure
                if not self._running:
                    return ""
                if time.time() >= self._batch.expires_at:
                    return "expired"
                if self._journal.unsaved and not self._journal.save():
                    return "full"
                require_room(self._pipeline.config.server.files_path, self._pipeline.config.storage)
        finally:
            self._ended.set()
            gevent.killall(list(self._running.values()))

    def _fill(self) -> None:
        while not self._ended.is_set() and len(self._running) < self._window:
            if self._resumed:
                index = self._resumed.popleft()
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
            yield_to_loop()  # a refused line did no I/O, so a run of them would block other greenlets
            del self._running[index]
            self._bytes -= self._plan.size(index)
            self._fill()
        except Exception as error:
            self._failure = error
            self._ended.set()

    def _answer(self, index: int) -> None:
        line, faults, strikes, generated = self._plan.line(index), 0, 0, self._generated
        for pause in backoff_delays():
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
                is_transient(error)
                or (is_engine_fault(error) and faults < FAULT_ATTEMPTS and strikes < STRIKES)
            ):
                self._report(line, delivery, error)
                body = openai_shape(error)
                return self._journal.answer(
                    index, line.custom_id, error.status, delivery.request_id, body, Usage()
                )
            time.sleep(pause)
        return None

    def _report(self, line: Line, delivery: Delivery, error: GatewayError) -> None:
        failed = FailedRequest(
            id=delivery.request_id,
            route=f"POST {self._batch.endpoint} in {self._batch.id}",
            account=self._batch.account,
            body=bytes(line.body),
            ms=round((time.monotonic() - delivery.arrived) * 1000),
        )
        report_failure(self._pipeline, failed, error)

    def _attempt(self, line: Line, delivery: Delivery) -> tuple[object, Usage]:
        pipeline = self._pipeline
        caller = self._caller = self._caller or pipeline.callers.by_account(self._batch.account)
        request, render = ENDPOINTS[self._batch.endpoint](line.body, pipeline, caller, delivery.request_id)
        with pipeline.submit(request, caller, delivery) as reply:
            slots = sum(info.slots for info in pipeline.catalog.known(reply.name).infos)
            self._slots = max(1, min(slots, caller.tier.max_running or slots))
            self._fill()
            body = render(reply)
            self._generated += reply.admitted.cache != "hit"
            return body, reply.usage
