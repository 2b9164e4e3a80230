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

from llm_server.config import Config
from llm_server.errors import SetupError
from llm_server.greenlets import settle_in, spawn_vital
from llm_server.store import leases
from llm_server.store.connection import LEASE_SECONDS, StoreError, connect
from llm_server.store.leases import WorkerRecord
from llm_server.store.queue import sweep
from workers.health import Engine
from workers.intake import Intake
from workers.outbox import Outbox
from workers.slot import SlotWorker
from workers.tidying import tidy_forever

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.25  # while jobs run: how soon one that is late, or that nobody waits for, is stopped


class WorkerProcess:
    def __init__(self, config: Config) -> None:
        self._store = connect(config.server)
        self._outbox = Outbox(self._store)
        self._engines: dict[str, Engine] = {}
        self._watchers = Group()
        self._slots = Group()
        self._name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._started = int(time.time())
        self._draining = False
        self._heart = spawn_vital(self._beat_forever)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        for settings in config.backends.values():
            if settings.id not in self._engines:
                engine = self._engines[settings.id] = Engine(settings, config, self._store, self._name)
                self._watchers.spawn(self._watch, engine)
                self._watchers.spawn(tidy_forever, engine)
        for engine in self._engines.values():
            engine.config, engine.settings = config, config.backends.get(engine.id, engine.settings)
            engine.needed = True  # the last report may be older than the first route to it
            engine.look_again()

    def drain(self, hurry: Event) -> None:
        """Take no more jobs, and give those in hand `drain_seconds` to end."""
        self._draining = True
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
        self._outbox.close()

    def _watch(self, engine: Engine) -> None:
        """A backend that was taken out of the settings is served for as long as jobs can still reach it."""
        slots = Group()
        with closing(Intake(self._store, engine)) as intake:
            while engine.needed or engine.id in self.config.backends:
                engine.look()
                while len(slots) < engine.slots:
                    self._slots.add(slots.spawn(SlotWorker(self._store, engine, intake, self._outbox).work))
                engine.report()
                engine.rest()
        del self._engines[engine.id]

    def _beat_forever(self) -> None:
        store, runs = self._store.apart(), self._outbox.runs
        renewed = swept = 0.0
        while True:
            now = time.monotonic()
            for run in runs.values():
                run.check_time(now)
            try:
                if runs or now - renewed >= 1:
                    record = WorkerRecord(
                        self._name,
                        socket.gethostname(),
                        os.getpid(),
                        self._started,
                        len(runs),
                        self._draining,
                    )
                    self._outbox.stop(leases.renew(store, record, [run.lease for run in runs.values()]))
                    renewed = now
                if now - swept >= 1:
                    sweep(store)
                    swept = now
            except StoreError:
                # Its slots are about to go to others, and an engine must not get more than it has.
                if time.monotonic() - renewed > LEASE_SECONDS - 3:
                    self._outbox.stop(list(runs))
            gevent.sleep(BEAT_SECONDS)


def run(config: Config, reload: Callable[[], Config]) -> None:
    """Work until SIGTERM, which drains, or SIGINT. SIGHUP takes the settings that `reload` returns."""
    process = WorkerProcess(config)
    settle_in()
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
