"""Starts and stops the engines of this machine's devices as the scheduler orders, and lists them in Redis."""

import logging
import time
from contextlib import suppress

from llm_server.backends.endpoint import LaunchedBackend
from llm_server.config import ServerConfig, mib
from llm_server.embedded.addresses import Addresses, refused_backend
from llm_server.embedded.data_folder import DataFolder
from llm_server.embedded.engine_process import EngineProcess, address_of, is_free
from llm_server.embedded.engines import Engine, Plan
from llm_server.embedded.processes import Supervisor
from llm_server.errors import SetupError
from llm_server.scheduler import devices
from llm_server.scheduler.devices import CALM_STEP_SECONDS, STEP_SECONDS, Ended, Entry, Order
from llm_server.scheduler.listings import Listed, Listing
from llm_server.store.connection import StoreError, connect
from llm_server.store.scripts import LEASE_SECONDS

log = logging.getLogger(__name__)

LOG_SECONDS = 1  # between the reports of a log that grows
_RUNS = ("loading", "loaded", "closing")


class Launcher:
    """It takes a step whenever the supervisor waits. While Redis is away, engines stay as they are."""

    def __init__(self, supervisor: Supervisor, folder: DataFolder, server: ServerConfig, host: str) -> None:
        self.failures: dict[str, str] = {}  # by engine, the cause of its last load's failure
        self._supervisor = supervisor
        self._folder = folder
        self._store = connect(server)
        self._name = folder.launcher_name()
        self._addresses = Addresses(folder, host)
        self._plan = Plan()
        self._backends: dict[str, LaunchedBackend] = {}
        self._served = Plan()  # the plan that requests follow, which during a reload is still the old one
        self._served_backends: dict[str, LaunchedBackend] = {}
        self._listed: dict[str, list[str]] = {}  # the ids of each model's engines, as last registered
        self._preload: set[str] = set()
        self._processes: dict[str, EngineProcess] = {}
        self._orders: dict[str, Order] = {}
        self._ended: list[Ended] = []
        self._log_sizes: dict[str, int] = {}
        self._registered = False
        self._step_at = self._logged = 0.0
        self._is_calm = False

    def stage(self, plan: Plan) -> None:
        """Load the new engines of `plan` that fit beside the old ones. No request goes to them yet."""
        self._backends = self._addresses.backends_of(plan)
        self._plan = plan
        self.failures.clear()
        self._announce({id for id in plan.engines if id not in self._served.engines})

    def commit(self) -> None:
        """Send requests to the staged engines, and retire the others once they are idle."""
        new = self._plan.engines.keys() - self._served.engines.keys() - self.failures.keys()
        self._served, self._served_backends = self._plan, self._backends
        self._announce(new)
        self._sweep_files()

    def roll_back(self) -> None:
        self._plan, self._backends, self._registered = self._served, self._served_backends, False

    def arriving(self) -> list[Engine]:
        """The engines that are being loaded, or are still to be preloaded."""
        ids = {
            id
            for id, order in self._orders.items()
            if order.preload or order.phase in ("reserved", "loading")
        }
        return [each for id, each in self._plan.engines.items() if id in ids and id not in self.failures]

    def resign(self) -> None:
        """Take no more jobs. The engines run on until the supervisor ends."""
        self._supervisor.on_wait = None
        with suppress(StoreError):  # its lease then runs out
            devices.resign(self._store, self._name)

    def _announce(self, preload: set[str]) -> None:
        self._preload |= preload
        # A launcher that was killed holds its devices until its lease ends.
        deadline = time.monotonic() + LEASE_SECONDS + 2
        try:
            while taken := self._register():
                if time.monotonic() > deadline:
                    advice = "`serve` runs every device, unless it is given its own with --device."
                    raise SetupError(f"Another llm-server already runs the device {taken}. {advice}")
                self._supervisor.wait(lambda: False, 0.5)
            self._step()
        except StoreError as error:
            raise SetupError(f"The engines could not be listed in Redis: {error}") from None
        self._supervisor.on_wait = self._step_if_due

    def _step_if_due(self) -> float:
        """Returns the seconds until the next step."""
        for process in list(self._processes.values()):
            process.enforce_time_limits()
            if not process.running:
                self._finish(process)
        if time.monotonic() >= self._step_at:
            try:
                if self._registered or not self._register():
                    self._step()
            except (StoreError, SetupError, OSError) as error:
                log.debug("The launcher could not take a step: %s", error)
            self._step_at = time.monotonic() + (CALM_STEP_SECONDS if self._is_calm else STEP_SECONDS)
        return max(0, self._step_at - time.monotonic())

    def _step(self) -> None:
        orders = devices.step(self._store, self._name, self._ended, self._grown_logs())
        self._ended, self._is_calm = [], orders.calm
        if not orders.registered:
            self._registered, self._preload = False, set(self._plan.engines)
            return
        self._orders = orders.residents
        for id, process in self._processes.items():
            order = self._orders.get(id)
            if not order or order.phase not in _RUNS or order.load != process.load:
                process.stop()
            elif order.phase != "loading" and not process.loaded:
                process.loaded = True
                self.failures.pop(id, None)
                log.info("Loaded %s on %s", process.engine.name, process.engine.device)
        for id, order in self._orders.items():
            if id in self._processes:
                continue
            if order.phase == "loading" and (id in self._plan.engines or id in self._served.engines):
                self._start(id, order.load)
            elif order.phase in (*_RUNS, "stopping"):
                self._ended.append(Ended(id, order.load, "Its engine is gone.", "Its engine is gone."))

    def _start(self, id: str, load: int) -> None:
        plan, backends = (self._plan, self._backends)
        if id not in plan.engines:
            plan, backends = self._served, self._served_backends
        engine, log_file = plan.engines[id], self._folder.engine_log(id)
        if not engine.model.port and not is_free(*address_of(backends[id])):  # taken while it was cold
            self._addresses.forget_port(id)
            backends |= self._addresses.backends_of(plan)
            self._registered = False
        log.info("Loading %s on %s (log: %s)", engine.name, engine.device, log_file)
        env = plan.devices[engine.device].env
        self._processes[id] = EngineProcess(engine, backends[id], load, env, log_file, self._supervisor)
        self._log_sizes.pop(id, None)

    def _finish(self, process: EngineProcess) -> None:
        id, ended = process.engine.id, process.finish()
        del self._processes[id]
        self._ended.append(ended)
        with suppress(StoreError):
            self._store.redis.hset(self._store.names.backend + id, "log", process.log_tail())
        self._step_at = 0
        if process.was_stopped:
            log.info("Unloaded %s from %s", process.engine.name, process.engine.device)
        else:
            log.error("%s is down: %s", process.engine.name, ended.cause)
            if not process.loaded:
                self.failures[id] = ended.cause
        if id not in self._plan.engines and id not in self._served.engines:
            self._registered = False
            self._sweep_files()

    def _grown_logs(self) -> dict[str, str]:
        if time.monotonic() - self._logged < LOG_SECONDS:
            return {}
        self._logged, before = time.monotonic(), self._log_sizes
        self._log_sizes = {id: process.log_size for id, process in self._processes.items()}
        return {
            id: self._processes[id].log_tail()
            for id, size in self._log_sizes.items()
            if size != before.get(id)
        }

    def _register(self) -> str:
        """Returns a device that another launcher runs, if there is one."""
        if self._ended and devices.step(self._store, self._name, self._ended).registered:
            self._ended = []  # so that a failure is not taken for a plain unloading
        engines = self._served.engines | self._plan.engines
        backends = {id: each.backend for id, each in self._processes.items()}
        backends |= self._served_backends | self._backends
        entries = [
            Entry(
                id,
                each.name,
                each.device,
                each.memory,
                each.model.idle_seconds and each.model.idle_seconds * 1000,
                each.model.preload and id in self._preload,
                each.model.port,
            )
            for id, each in engines.items()
        ]
        sizes = {
            name: mib(each.memory_gb) for name, each in (self._served.devices | self._plan.devices).items()
        }
        running = {id: process.load for id, process in self._processes.items()}
        listings = self._listings(backends, list(sizes))
        taken = devices.register(self._store, self._name, sizes, entries, listings, running)
        if not taken:
            self._registered = True
            self._preload.clear()
        return taken

    def _listings(self, backends: dict[str, LaunchedBackend], names: list[str]) -> dict[str, Listing]:
        """A removed model stays listed while it runs, for web processes that have yet to reload."""
        served = self._served
        leaving = {name: [id for id in ids if id in self._processes] for name, ids in self._listed.items()}
        self._listed = {name: ids for name, ids in leaving.items() if ids} | served.models
        models: dict[str, dict[str, Listed]] = {
            each: {} for each in (*names, *(b.device for b in backends.values()))
        }
        for name, ids in self._listed.items():
            for id in ids:
                engine = served.engines.get(id) or self._processes[id].engine
                models[engine.device][name] = Listed(id, engine.task)
        listings: dict[str, Listing] = {}
        for device, listed in models.items():
            own = [backend for backend in backends.values() if backend.device == device]
            for name, reason in served.refused.items() if not listings else ():
                own.append(refused_backend(name, device, reason))
                listed[name] = Listed(own[-1].id)
            listings[device] = Listing(self._name, device, tuple(own), listed)
        return listings

    def _sweep_files(self) -> None:
        self._folder.remove_engines_except(
            {*self._plan.engines, *self._served.engines, *self._processes}, self.failures
        )
