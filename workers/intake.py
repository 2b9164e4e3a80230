"""Takes a backend's jobs from its RQ queue, for all of a worker's idle slots in one round trip."""

import secrets
from contextlib import suppress

import gevent
from gevent.event import AsyncResult, Event

from llm_server.runtime.greenlets import spawn_vital
from llm_server.scheduler import leases
from llm_server.scheduler.leases import Claim
from llm_server.store.connection import Store, StoreError
from workers.health import BackendMonitor

POLL_SECONDS = 1  # the longest wait for a job, and so the longest before a close is noticed


class Intake:
    def __init__(self, store: Store, monitor: BackendMonitor) -> None:
        self._shared_store = store
        self._store = store.with_own_connection(timeout=POLL_SECONDS + 3)
        self._monitor = monitor
        self._idle: list[AsyncResult[Claim | None]] = []
        self._wanted = Event()
        self._open = True
        spawn_vital(self._run)

    def next(self) -> Claim | None:
        """Wait for a job. None means that no more will come."""
        while self._open:
            result: AsyncResult[Claim | None] = AsyncResult()
            self._idle.append(result)
            self._wanted.set()
            claim: Claim | None = result.get()
            if not claim or not (claim.payload_pieces or claim.journal_pieces):
                return claim
            # In the slot's own greenlet, so that other slots' claims do not wait for it.
            with suppress(StoreError):  # the job then starts again when its lease expires
                if claim := leases.complete_claim(self._shared_store, claim):
                    return claim
        return None

    def close(self) -> None:
        """Stop claiming jobs. Those from a claim that is under way still run."""
        self._open = False
        self._wanted.set()

    def _run(self) -> None:
        while self._open:
            if not self._idle:
                self._wanted.clear()
                self._wanted.wait()
            elif not self._monitor.reachable:  # leave the jobs to a worker that can reach the engine
                gevent.sleep(0.05)
            else:
                self._take()
        for result in self._idle:
            result.set(None)
        self._store.close()

    def _take(self) -> None:
        try:
            claims = leases.take(
                self._store, self._monitor.id, secrets.token_hex(8), len(self._idle), POLL_SECONDS
            )
        except StoreError:
            gevent.sleep(0.25)
            return
        for claim in claims:
            self._idle.pop().set(claim)
        gevent.sleep(0)  # let the claimed jobs call the engine before claiming more
