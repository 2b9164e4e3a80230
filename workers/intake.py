"""Takes a backend's jobs from its RQ queue, for all of a worker's idle slots in one round trip."""

import secrets

import gevent
from gevent.event import AsyncResult, Event

from llm_server.greenlets import spawn_vital
from llm_server.store import leases
from llm_server.store.connection import Store, StoreError
from llm_server.store.leases import Claim
from workers.health import Engine

POLL_SECONDS = 1  # how soon it notices that it should stop


class Intake:
    def __init__(self, store: Store, engine: Engine) -> None:
        self._store = store.apart(timeout=POLL_SECONDS + 3)
        self._engine = engine
        self._idle: list[AsyncResult[Claim | None]] = []
        self._wanted = Event()
        self._open = True
        spawn_vital(self._run)

    def next(self) -> Claim | None:
        """Wait for a job. None means that no more will come."""
        if not self._open:
            return None
        result: AsyncResult[Claim | None] = AsyncResult()
        self._idle.append(result)
        self._wanted.set()
        claim: Claim | None = result.get()
        return claim

    def close(self) -> None:
        """Jobs that are being claimed just now still reach their slots."""
        self._open = False
        self._wanted.set()

    def _run(self) -> None:
        while self._open:
            if not self._idle:
                self._wanted.clear()
                self._wanted.wait()
            elif not self._engine.reachable:  # another worker may reach it, and should get its jobs
                gevent.sleep(0.05)
            else:
                self._take()
        for result in self._idle:
            result.set(None)
        self._store.close()

    def _take(self) -> None:
        try:
            claims = leases.take(
                self._store, self._engine.id, secrets.token_hex(8), len(self._idle), POLL_SECONDS
            )
        except StoreError:
            gevent.sleep(0.25)
            return
        for claim in claims:
            self._idle.pop().set(claim)
        gevent.sleep(0)  # they reach their engine before this asks for more
