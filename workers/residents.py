"""A worker's part in loading models: it finds out when an engine has come up, and leaves a cold one alone.

It runs the jobs of the engines that its own launcher starts. An engine that swaps by itself has no launcher,
so the workers also ask that one to load and unload.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

import gevent

from llm_server import backends
from llm_server.backends import Backend, failures
from llm_server.backends.endpoint import LaunchedBackend
from llm_server.config import BackendConfig, Config, mib
from llm_server.errors import GatewayError
from llm_server.generation import EngineInfo
from llm_server.runtime.greenlets import spawn_vital
from llm_server.scheduler import devices
from llm_server.scheduler.devices import (
    CALM_STEP_SECONDS,
    HIDDEN_CAUSE,
    STEP_SECONDS,
    WORKERS,
    Ended,
    Entry,
    Resident,
    for_clients,
)
from llm_server.scheduler.listings import read_listings
from llm_server.store.connection import Store, StoreError
from workers.health import BackendMonitor

log = logging.getLogger(__name__)

LOADING_SECONDS = 0.05  # between checks, since each is part of a swap
COLD_SECONDS = 60  # a change of phase ends this wait
_RUNS = ("loading", "loaded", "closing")


class Residency:
    """What Redis says of this worker's residents. `on_change` is called whenever that has changed."""

    def __init__(self, store: Store, launcher: str, on_change: Callable[[], None]) -> None:
        self.launched: dict[str, LaunchedBackend] = {}
        self.residents: dict[str, Resident] = {}
        self.entries: dict[str, Entry] = {}  # of the engines that swap by themselves
        self.ended: list[Ended] = []
        self._store = store
        self._launcher = launcher
        self._on_change = on_change
        self._version: bytes | None = None
        self._steps = False
        self._sizes: dict[str, int] = {}
        self._registered = False
        self._follower = spawn_vital(self._follow)

    def configure(self, config: Config) -> None:
        self._sizes = {name: mib(device.memory_gb) for name, device in config.devices.items()}
        self.entries = {}
        for name, model in config.models.items():
            for backend, device in zip(model.backends, model.devices, strict=False):
                memory = mib(model.memory_gb) if model.memory_gb else self._sizes[device]
                idle_ms = model.idle_seconds and model.idle_seconds * 1000
                self.entries.setdefault(
                    backend.id, Entry(backend.id, name, device, memory, idle_ms, model.preload)
                )
        self._steps = self._steps or bool(self.entries)
        self._registered = False

    def close(self) -> None:
        self._follower.kill()

    def _follow(self) -> None:
        while True:
            with suppress(StoreError):  # the worker's heartbeat reports that
                if self._steps:
                    self._step()
                if self._steps or self._launcher:
                    self._read_if_changed()
            is_calm = all(resident.phase == "loaded" for resident in self.residents.values())
            gevent.sleep(CALM_STEP_SECONDS if is_calm else STEP_SECONDS)

    def _step(self) -> None:
        if not self._registered:
            sizes = {entry.device: self._sizes[entry.device] for entry in self.entries.values()}
            devices.register(self._store, WORKERS, sizes, list(self.entries.values()))
            self._registered = True
        ended = self.ended[:]
        self._registered &= devices.step(self._store, WORKERS, ended).registered
        del self.ended[: len(ended)]

    def _read_if_changed(self) -> None:
        version = self._store.redis.get(self._store.names.residents_version)
        if version == self._version:
            return
        self.residents = devices.read_residents(self._store)
        own = [listing for listing in read_listings(self._store) if listing.launcher == self._launcher]
        self.launched = {backend.id: backend for listing in own for backend in listing.backends}
        self._version = version
        self._on_change()


class ResidentMonitor(BackendMonitor):
    """Asks an engine nothing while its model is not loaded, since even a probe may make it load.

    A backend that is on no device counts as always loaded. A reload can put it on one, or take it off.
    """

    def __init__(
        self, settings: BackendConfig, config: Config, store: Store, worker: str, residency: Residency
    ) -> None:
        super().__init__(settings, config, store, worker)
        self._residency = residency
        self._followed: tuple[str, int] | None = None

    @property
    def slots(self) -> int:
        return super().slots if self._phase in _RUNS else 0

    def check(self) -> None:
        phase, resident = self._phase, self._resident
        if phase in _RUNS:
            if (load := resident.load if resident else None) != self._load:
                self._load, self._problem, self._checked = load, "not yet loaded", False
            super().check()
            if resident and self._swaps_itself and phase == "loading" and self._problem:
                self._report_end(resident, self._problem)
            return
        self._problem, self._checked, self.needed = "not loaded", False, resident is not None
        if resident and phase == "stopping" and self._swaps_itself:
            with suppress(GatewayError):  # it makes room by itself when it has to
                backends.unload(self.settings)
            self._report_end(resident, "")

    def report(self) -> None:
        if self._checked and (self._phase != "loading" or not self._problem):
            super().report()

    def wait_for_next_check(self) -> None:
        if self._phase in ("loaded", "closing"):
            return super().wait_for_next_check()
        self._wake.wait(LOADING_SECONDS if self._phase == "loading" else COLD_SECONDS)
        self._wake.clear()
        return None

    def follow_phase(self) -> None:
        resident = self._resident
        now = (resident.phase, resident.load) if resident else None
        if now != self._followed:
            self._followed = now
            self.check_soon()

    @property
    def _swaps_itself(self) -> bool:
        return not isinstance(self.settings, LaunchedBackend)

    @property
    def _resident(self) -> Resident | None:
        return self._residency.residents.get(self.id)

    @property
    def _phase(self) -> str:
        if resident := self._resident:
            return resident.phase
        is_launched = isinstance(self.settings, LaunchedBackend) and self.settings.device
        return "absent" if is_launched or self.id in self._residency.entries else "loaded"

    @property
    def _expects_up(self) -> bool:
        return self._phase == "loaded"

    def _discover(self) -> tuple[Backend, EngineInfo]:
        if self._swaps_itself and self._phase == "loading":
            backends.load(self.settings)
        backend, info = super()._discover()
        if not self._swaps_itself and self._phase == "loading" and backend.says_it_is_loading():
            backend.close()
            raise failures.loading(f"{self.settings.root} answers 503 to /health")
        return backend, info

    def _report_end(self, resident: Resident, problem: str) -> None:
        if problem:
            log.warning("%s could not load %s: %s", self.settings.root, resident.engine, problem)
        model, public = self.config.models.get(resident.engine), HIDDEN_CAUSE
        if model and model.expose_name:
            public = f"Its engine did not load it: {for_clients(problem, self.settings.root)}"
        self._residency.ended.append(Ended(self.id, resident.load, problem, public))
        self._wake.clear()
        self._wake.wait(1)  # for the phase to change, so that the engine is not asked twice
