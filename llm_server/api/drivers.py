"""Runs work that outlives its request: batches and background responses.

A driver is a greenlet that runs one of them under a lease. Any web process takes over work
whose lease has expired, so a driver that hits an error can simply stop. The work is cancelled once
its account has no valid key, since its owner could then neither stop it nor read its results."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import gevent

from llm_server.accounts.keys import Accounts
from llm_server.api.failures import as_gateway_error
from llm_server.errors import GatewayError
from llm_server.pipeline.core import Pipeline
from llm_server.records.base import Kind, LeaseLost, RecordLease, Records
from llm_server.store.connection import StoreError

log = logging.getLogger(__name__)

RENEW_SECONDS = 1
MAX_BACKOFF_SECONDS = 30
# An engine may fail on one request every time, so such faults are retried for only about 90 seconds.
FAULT_ATTEMPTS = 10


class Drivers:
    def __init__(
        self, pipeline: Pipeline, kind: Kind, resume: Callable[[Pipeline, RecordLease], None]
    ) -> None:
        self._pipeline = pipeline
        self._kind = kind
        self._resume = resume
        self._driving: dict[str, tuple[RecordLease, gevent.Greenlet[..., None]]] = {}
        pipeline.background.spawn(self._run)

    def start(
        self, lease: RecordLease, work: Callable[[], None] | None = None
    ) -> "gevent.Greenlet[..., None]":
        """Start a driver that runs `work`, or by default resumes from the stored record."""
        self.stop(lease.id)
        driver = gevent.spawn(self._drive, lease, work or partial(self._resume, self._pipeline, lease))
        self._driving[lease.id] = lease, driver
        return driver

    def stop(self, id: str) -> None:
        """Stop a driver now. It would otherwise notice the loss of its lease only at the next renewal."""
        if held := self._driving.pop(id, None):
            # A greenlet that is killed before it starts cannot close what it was given, so let it start.
            gevent.spawn(held[1].kill, block=False)

    def _drive(self, lease: RecordLease, work: Callable[[], None]) -> None:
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

    def _holds(self, lease: RecordLease) -> bool:
        return lease.id in self._driving and self._driving[lease.id][0] == lease

    def _run(self) -> None:
        try:
            while True:
                gevent.sleep(RENEW_SECONDS)
                if self._pipeline.heartbeat.alive:
                    with suppress(StoreError):
                        self._renew_and_adopt()
                        self._cancel_for_accounts_without_keys()
        finally:
            held = list(self._driving.values())
            gevent.killall([driver for _, driver in held])
            with suppress(StoreError):
                self._records.renew([lease for lease, _ in held], release=True)

    def _renew_and_adopt(self) -> None:
        records = self._records
        for lease in records.renew([lease for lease, _ in self._driving.values()]):
            if self._holds(lease):
                self.stop(lease.id)
        for lease in records.sweep():
            self.start(lease)

    def _cancel_for_accounts_without_keys(self) -> None:
        records = self._records
        owners = records.owners(list(self._driving))
        keyless = Accounts(self._pipeline.store).without_keys(list(set(owners.values())))
        for id, account in owners.items():
            if account in keyless and (lease := records.cancel(id)):
                log.info("%s is cancelled: its account has no valid key", id)
                self.start(lease)

    @property
    def _records(self) -> Records:
        return Records(self._pipeline.store, self._pipeline.config, self._kind)


def is_transient(error: GatewayError) -> bool:
    """Whether a retry may succeed: an outage, a full queue or a rate limit."""
    return error.status == 503 or (error.status == 429 and error.code != "request_too_large")


def is_engine_fault(error: GatewayError) -> bool:
    return error.status in (502, 504) and error.code.startswith("engine")


def backoff_delays() -> Iterator[float]:
    """Seconds to wait between attempts."""
    seconds = 0.25
    while True:
        yield seconds * random.uniform(0.8, 1.2)
        seconds = min(seconds * 2, MAX_BACKOFF_SECONDS)
