"""A worker process: a greenlet for each slot, one that watches each backend, and a heartbeat."""

import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress

import gevent
from gevent.event import Event
from gevent.pool import Group

from llm_server.config import BackendConfig, Config
from llm_server.errors import SetupError
from llm_server.runtime.greenlets import spawn_vital, tune_gc
from llm_server.scheduler import leases
from llm_server.scheduler.cancellation import sweep
from llm_server.scheduler.leases import WorkerRecord
from llm_server.store.connection import StoreError, connect
from llm_server.store.scripts import LEASE_SECONDS
from workers.health import BackendMonitor
from workers.intake import Intake
from workers.outbox import Outbox
from workers.pausing import renewal_of
from workers.residents import Residency, ResidentMonitor
from workers.rq_status import StatusPublisher
from workers.slot import SlotWorker
from workers.snapshot_cleanup import clean_up_forever
from workers.watchdog import watch

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.25  # how often running jobs are checked for a timeout or a cancellation


class WorkerProcess:
    """`launcher` names the process that has started this one, and whose engines it runs jobs on."""

    def __init__(self, config: Config, launcher: str = "") -> None:
        self._store = connect(config.server)
        self._outbox = Outbox(self._store)
        self._rq_status = StatusPublisher(self._store)
        self._monitors: dict[str, ResidentMonitor] = {}
        self._watchers = Group()
        self._slots = Group()
        self._name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._started = int(time.time())
        self._draining = False
        self._heart = spawn_vital(self._beat_forever)
        self._backends: dict[str, BackendConfig] = {}
        self._residency = Residency(self._store, launcher, self._follow_residents)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        self._residency.configure(config)
        self._update_monitors()
        for monitor in self._monitors.values():
            monitor.needed = True  # until its next health report, which sees the new routes
            monitor.check_soon()

    def _follow_residents(self) -> None:
        self._update_monitors()
        for monitor in self._monitors.values():
            monitor.follow_phase()

    def _update_monitors(self) -> None:
        config, residency = self.config, self._residency
        self._backends = config.backends | residency.launched
        for id, settings in self._backends.items():
            if id not in self._monitors:
                monitor = self._monitors[id] = ResidentMonitor(
                    settings, config, self._store, self._name, residency
                )
                self._watchers.spawn(self._watch, monitor)
                self._watchers.spawn(clean_up_forever, monitor)
        for monitor in self._monitors.values():
            monitor.config, monitor.settings = config, self._backends.get(monitor.id, monitor.settings)

    def drain(self, hurry: Event) -> None:
        """Take no more jobs, and give the running ones `drain_seconds` to end."""
        self._draining = True
        self._residency.close()
        self._watchers.kill()
        deadline = time.monotonic() + self.config.server.drain_seconds
        while self._slots and time.monotonic() < deadline and not hurry.wait(0.05):
            pass
        self._outbox.stop(list(self._outbox.runs))
        with suppress(TimeoutError), gevent.Timeout(1, TimeoutError):
            while self._outbox.runs:
                gevent.sleep(0.01)
            self._heart.kill()
            try:
                leases.resign(self._store, self._name)
            except StoreError as error:
                log.warning("could not tell Redis that this worker has stopped: %s", error)
        with suppress(TimeoutError), gevent.Timeout(1, TimeoutError):
            self._rq_status.close()
        self._outbox.close()

    def _watch(self, monitor: BackendMonitor) -> None:
        """Check a backend and run a worker for each slot, until neither settings nor jobs refer to it."""
        slots = Group()
        with closing(Intake(self._store, monitor)) as intake, monitor.reporting():
            while monitor.needed or monitor.id in self._backends:
                monitor.check()
                while len(slots) < monitor.slots:
                    worker = SlotWorker(self._store, monitor, intake, self._outbox)
                    self._rq_status.add(worker)
                    self._slots.add(slots.spawn(worker.work))
                monitor.report()
                monitor.wait_for_next_check()
        del self._monitors[monitor.id]

    def _beat_forever(self) -> None:
        store, runs = self._store.with_own_connection(), self._outbox.runs
        renewed = swept = 0.0
        while True:
            now = time.monotonic()
            try:
                watch(store, list(runs.values()), now)
                if runs or now - renewed >= 1:
                    record = WorkerRecord(
                        self._name,
                        socket.gethostname(),
                        os.getpid(),
                        self._started,
                        len(runs),
                        self._draining,
                    )
                    orders = leases.renew(store, record, [renewal_of(run, now) for run in runs.values()])
                    self._outbox.stop(orders.stop)
                    self._outbox.pause(orders.pause)
                    renewed = now
                if now - swept >= 1:
                    sweep(store)
                    swept = now
            except StoreError:
                # Stop jobs before their leases expire, or their slots would be given out while in use.
                if time.monotonic() - renewed > LEASE_SECONDS - 3:
                    self._outbox.stop(list(runs))
            gevent.sleep(BEAT_SECONDS)


def run(config: Config, reload: Callable[[], Config], launcher: str = "") -> None:
    """Work until SIGTERM, which drains, or SIGINT. SIGHUP takes the settings that `reload` returns."""
    process = WorkerProcess(config, launcher)
    tune_gc()
    stop, hurry = Event(), Event()

    def reconfigure() -> None:
        try:
            process.configure(reload())
            log.info("Reloaded the settings")
        except SetupError as error:
            log.error("Keeping the old settings: %s", error)

    gevent.signal_handler(signal.SIGHUP, reconfigure)
    gevent.signal_handler(signal.SIGTERM, stop.set)
    gevent.signal_handler(signal.SIGINT, hurry.set)
    gevent.wait([stop, hurry], count=1)
    process.drain(hurry)
