"""Work that outlives its request. A greenlet drives it under a lease, and any web process takes over one
whose lease has lapsed. So a driver that meets trouble need only stop."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import gevent

from llm_server.api.failures import as_gateway_error
from llm_server.errors import GatewayError
from llm_server.pipeline import Pipeline
from llm_server.store.connection import StoreError
from llm_server.store.records import Kind, Lease, LeaseLost, Records

log = logging.getLogger(__name__)

ROUND_SECONDS = 1
LONGEST_PAUSE_SECONDS = 30
# An engine that fails on one request may do so for ever, so that is tried only for about 90 seconds.
FAULT_ATTEMPTS = 10


class Drivers:
    def __init__(self, pipeline: Pipeline, kind: Kind, resume: Callable[[Pipeline, Lease], None]) -> None:
        self._pipeline = pipeline
        self._kind = kind
        self._resume = resume
        self._driving: dict[str, tuple[Lease, gevent.Greenlet[..., None]]] = {}
        pipeline.background.spawn(self._run)

    def start(self, lease: Lease, work: Callable[[], None] | None = None) -> "gevent.Greenlet[..., None]":
        """Do `work`, or else go on from what is stored."""
        self.stop(lease.id)
        driver = gevent.spawn(self._drive, lease, work or partial(self._resume, self._pipeline, lease))
        self._driving[lease.id] = lease, driver
        return driver

    def stop(self, id: str) -> None:
        """Stop at once a driver that would otherwise take a round to learn that its lease is gone."""
        if held := self._driving.pop(id, None):
            # A greenlet that is killed before it starts cannot close what it was given, so let it start.
            gevent.spawn(held[1].kill, block=False)

    def _drive(self, lease: Lease, work: Callable[[], None]) -> None:
        try:
            work()
        except LeaseLost:
            pass
        except Exception as error:
            reason = error if isinstance(error, OSError) else as_gateway_error(error).code
            log.warning("%s is paused until its lease lapses: %s", lease.id, reason)
        finally:
            if self._holds(lease):
                del self._driving[lease.id]

    def _holds(self, lease: Lease) -> bool:
        return lease.id in self._driving and self._driving[lease.id][0] == lease

    def _run(self) -> None:
        try:
            while True:
                gevent.sleep(ROUND_SECONDS)
                if self._pipeline.presence.alive:
                    with suppress(StoreError):
                        self._round()
        finally:
            held = list(self._driving.values())
            gevent.killall([driver for _, driver in held])
            with suppress(StoreError):
                self._records.renew([lease for lease, _ in held], release=True)

    def _round(self) -> None:
        records = self._records
        for lease in records.renew([lease for lease, _ in self._driving.values()]):
            if self._holds(lease):
                self.stop(lease.id)
        for lease in records.tend():
            self.start(lease)

    @property
    def _records(self) -> Records:
        return Records(self._pipeline.store, self._pipeline.config, self._kind)


def will_pass(error: GatewayError) -> bool:
    """Whether the cause lies with the moment and not with the request: an outage, a full queue, a limit."""
    return error.status == 503 or (error.status == 429 and error.code != "request_too_large")


def is_engine_fault(error: GatewayError) -> bool:
    return error.status in (502, 504) and error.code.startswith("engine")


def pauses() -> Iterator[float]:
    """Seconds to wait between attempts."""
    seconds = 0.25
    while True:
        yield seconds * random.uniform(0.8, 1.2)
        seconds = min(seconds * 2, LONGEST_PAUSE_SECONDS)
