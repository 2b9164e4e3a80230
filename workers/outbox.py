"""All that a worker's jobs send to Redis goes through here, in order: one write a tick for all streams."""

import logging
import time

import msgspec
from gevent.event import Event
from gevent.monkey import get_original

from llm_server.errors import GatewayError
from llm_server.generation import compact
from llm_server.greenlets import spawn_vital
from llm_server.pacing import give_way
from llm_server.store import leases
from llm_server.store.connection import Store, StoreError
from workers.run import Run, worker_lost

log = logging.getLogger(__name__)

TICK_SECONDS = 0.006  # the longest that a token waits for others to share its write
# With this many streams in one write, waking for each token costs more than handling it. So the whole process
# rests for the tick, and then reads all that has come.
CROWD = 8
MOST_ENDINGS = 32  # in one step, so that other clients of Redis get their turn

_rest = get_original("time", "sleep")
_encode = msgspec.json.Encoder().encode


class Outbox:
    def __init__(self, store: Store) -> None:
        self._store = store.apart()
        self.runs: dict[str, Run] = {}  # by holder, until Redis knows that they have ended
        self._unsent: dict[Run, None] = {}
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

    def end(self, run: Run, error: GatewayError | None) -> None:
        self._unsent.pop(run, None)
        self._begun.discard(run)
        self._ended.append((run, error))
        self._pending.set()
        self._urgent.set()

    def stop(self, holders: list[str]) -> None:
        for holder in holders:
            if run := self.runs.get(holder):
                run.stop()

    def close(self) -> None:
        self._writer.kill()
        self._store.close()

    def _write_forever(self) -> None:
        written, crowded = 0.0, False
        while True:
            self._pending.wait()
            if (rest := written + TICK_SECONDS - time.monotonic()) > 0 and not self._urgent.is_set():
                if crowded:
                    _rest(rest)
                    give_way()
                else:
                    self._urgent.wait(rest)
            self._pending.clear()
            self._urgent.clear()
            written = time.monotonic()
            while ended := self._ended[:MOST_ENDINGS]:
                del self._ended[:MOST_ENDINGS]
                self._finish(ended)
            # The last events of a run go with its end, so that nobody sees a whole reply before it counts.
            runs = [run for run in self._unsent if not run.done]
            crowded = len(runs) >= CROWD
            if runs:
                self._emit(runs)

    def _emit(self, runs: list[Run]) -> None:
        self._unsent.clear()
        batches = [(run.lease, run.address, _encode(run.unsent)) for run in runs]
        for run in runs:
            run.unsent = []
        try:
            unwanted, addresses = leases.emit(self._store, batches)
        except StoreError as error:
            # Their streams may now have a gap, so they must not end as if they were whole.
            log.warning("could not pass on events: %s", error)
            for run in runs:
                run.broken = True
                run.stop()
        else:
            self.stop(unwanted)
            for holder, address in addresses.items():
                self.runs[holder].address = address

    def _finish(self, ended: list[tuple[Run, GatewayError | None]]) -> None:
        try:
            leases.finish(self._store, [_ending(run, error) for run, error in ended])
        except StoreError as failure:
            log.warning("could not end %d jobs, so their leases will run out: %s", len(ended), failure)
        for run, _ in ended:
            del self.runs[run.lease.holder]


def _ending(run: Run, error: GatewayError | None) -> leases.Ending:
    if error or run.broken:
        return leases.Ending(run.lease, run.outcome(error or worker_lost()))
    return leases.Ending(run.lease, run.outcome(None), _encode(run.unsent), _encode(compact(run.events)))
