"""All that a worker's jobs send to Redis goes through here, in order: one write a tick for all streams."""

import logging
import time

from gevent.event import Event
from gevent.monkey import get_original

from llm_server.errors import GatewayError
from llm_server.runtime.greenlets import spawn_vital
from llm_server.runtime.pacing import yield_to_loop
from llm_server.scheduler import leases
from llm_server.scheduler.failures import WORKER_LOST
from llm_server.store.connection import Store, StoreError
from llm_server.store.scripts import Blob
from workers.pausing import keep_progress_after_fault
from workers.run import Run

log = logging.getLogger(__name__)

TICK_SECONDS = 0.008  # the longest that a token waits for others to share its write
# With this many streams in one write, waking for each token costs more than handling it. So the whole process
# sleeps for the tick, and then reads all that has come.
MANY_STREAMS = 8
MOST_ENDINGS = 32  # in one step, so that other clients of Redis get their turn

_block_process = get_original("time", "sleep")


class Outbox:
    def __init__(self, store: Store) -> None:
        self._store = store.with_own_connection()
        self.runs: dict[str, Run] = {}  # by fencing token, until Redis knows that they have ended
        self._unsent: dict[Run, None] = {}
        self._flushing: dict[Run, Event] = {}  # each waits for its Event
        self._ended: list[tuple[Run, GatewayError | None]] = []
        self._begun: set[Run] = set()
        self._pending = Event()
        self._urgent = Event()  # a first token, or an end, which frees a slot
        self._writer = spawn_vital(self._write_forever)

    def notify(self, run: Run) -> None:
        """The run has events to send."""
        if run not in self._unsent:
            self._unsent[run] = None
            self._pending.set()
            if run not in self._begun:
                self._begun.add(run)
                self._urgent.set()

    def flush(self, run: Run) -> None:
        """Wait until Redis has all the run's events. They become the next piece of its event log."""
        flushed = self._flushing[run] = Event()
        self._pending.set()
        self._urgent.set()
        flushed.wait()

    def end(self, run: Run, error: GatewayError | None) -> None:
        self._unsent.pop(run, None)
        self._flushing.pop(run, None)
        self._begun.discard(run)
        self._ended.append((run, error))
        self._pending.set()
        self._urgent.set()

    def stop(self, fencing_tokens: list[str]) -> None:
        for fencing_token in fencing_tokens:
            if run := self.runs.get(fencing_token):
                run.stop()

    def pause(self, fencing_tokens: list[str]) -> None:
        """These runs are to pause, and no others."""
        for fencing_token, run in self.runs.items():
            run.pause_wanted = fencing_token in fencing_tokens

    def close(self) -> None:
        self._writer.kill()
        self._store.close()

    def _write_forever(self) -> None:
        written, crowded = 0.0, False
        while True:
            self._pending.wait()
            if (rest := written + TICK_SECONDS - time.monotonic()) > 0 and not self._urgent.is_set():
                if crowded:
                    _block_process(rest)
                    yield_to_loop()
                else:
                    self._urgent.wait(rest)
            self._pending.clear()
            self._urgent.clear()
            written = time.monotonic()
            while ended := self._ended[:MOST_ENDINGS]:
                del self._ended[:MOST_ENDINGS]
                self._finish(ended)
            # The last events of a run go with its end, so that nobody sees a whole reply before it counts.
            runs = [run for run in self._unsent if not (run.done or run.broken)]
            self._unsent.clear()
            crowded = len(runs) >= MANY_STREAMS
            flushing, self._flushing = self._flushing, {}
            if runs:
                self._emit(runs)
            for run, flushed in flushing.items():
                self._append(run)
                flushed.set()
            runs, flushing = [], {}  # or their payloads would stay in memory until the next write

    def _emit(self, runs: list[Run]) -> None:
        batches = [(run.lease, run.address, *run.output.take_unsent()) for run in runs]
        try:
            unwanted, addresses = leases.emit(self._store, batches)
        except StoreError as error:
            _break_off(runs, error)
        else:
            self.stop(unwanted)
            for fencing_token, address in addresses.items():
                self.runs[fencing_token].address = address

    def _append(self, run: Run) -> None:
        try:
            if not run.broken:
                leases.append(self._store, run.lease, *run.output.take_unlogged())
        except StoreError as error:
            _break_off([run], error)

    def _finish(self, ended: list[tuple[Run, GatewayError | None]]) -> None:
        try:
            leases.finish(self._store, [self._ending(run, error) for run, error in ended])
        except StoreError as failure:
            log.warning("could not end %d jobs, so their leases will run out: %s", len(ended), failure)
        for run, _ in ended:
            del self.runs[run.lease.fencing_token]

    def _ending(self, run: Run, error: GatewayError | None) -> leases.Ending:
        job, fencing_token, output = run.lease.job, run.lease.fencing_token, run.output
        outcome, is_part = run.outcome(error), run.lease.assignment.is_part
        if outcome.fault and outcome.fault != "unfit" and not run.broken:
            outcome.cannot_continue = not keep_progress_after_fault(run)
            has_progress = output.raw or output.choice > run.lease.assignment.choices_start
            if has_progress and not outcome.cannot_continue:
                self._hand_over(run)
        elif not error and (run.paused or is_part):
            self._hand_over(run)
        if run.broken:  # the journal still agrees with what has been sent, so another attempt can go on
            return leases.Ending(job, fencing_token, run.outcome(error or WORKER_LOST.error()))
        if error or run.paused:
            return leases.Ending(job, fencing_token, outcome)
        return leases.Ending(job, fencing_token, outcome, *map(Blob, output.last_events()))

    def _hand_over(self, run: Run) -> None:
        """Give Redis all that the run has written, since another attempt or another part ends the reply."""
        if run.output.unsent and not run.broken:
            self._emit([run])
        self._append(run)


def _break_off(runs: list[Run], error: Exception) -> None:
    """Their replies may now have a gap, so they must not end as if they were whole."""
    log.warning("could not pass on events: %s", error)
    for run in runs:
        run.broken = True
        run.stop()
