"""How `serve` and `worker --device` take up settings that name engines: at the start, and at each reload."""

import logging
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from msgspec.structs import replace

from llm_server.config import Config
from llm_server.embedded.data_folder import DataFolder
from llm_server.embedded.engines import Plan, plan_engines
from llm_server.embedded.processes import Supervisor
from llm_server.errors import SetupError

if TYPE_CHECKING:
    from llm_server.embedded.launcher import Launcher

log = logging.getLogger(__name__)

COMMAND_WAIT_SECONDS = 10  # a `command` that is slower to load goes on in the background


class Hosting:
    """`only` names the devices to run, if not all. `shared`: other machines are to reach the engines."""

    def __init__(
        self, supervisor: Supervisor, folder: DataFolder, only: Collection[str], shared: bool
    ) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self._only = only
        self._shared = shared
        self._launcher: Launcher | None = None
        self._plan = Plan()
        self._served: dict[str, list[str]] = {}  # by model, the ids of its engines

    def stage(self, config: Config) -> Config:
        """Begin to load what is new. Returns the settings, with the devices that were found."""
        self._plan = plan = plan_engines(config, self._only, self._supervisor)
        self._refuse_if_harmful(config, plan.refused)
        for name, reason in plan.refused.items():
            log.error("%s is down until the next reload: %s", name, reason)
        if not self._launcher and (plan.engines or plan.refused or self._only):
            # Imported here, so that a `serve` with only --backend never holds Redis's client.
            from llm_server.embedded.addresses import LOOPBACK, own_address
            from llm_server.embedded.launcher import Launcher

            host = own_address(config.server) if self._shared else LOOPBACK
            self._launcher = Launcher(self._supervisor, self._folder, config.server, host)
        if self._launcher:
            self._launcher.stage(plan)
        else:
            self._folder.remove_engines_except((), ())
        try:
            return replace(config, devices=config.devices or plan.devices)
        except ValueError as error:
            raise SetupError(str(error)) from None

    def settle(self, config: Config, worker_runs: Callable[[], bool] = lambda: True) -> None:
        """Wait for the staged engines, which a worker finds up. Raises if too much has failed."""
        failed, launcher = dict(self._plan.refused), self._launcher
        if launcher:
            patient_until = time.monotonic() + COMMAND_WAIT_SECONDS
            old = {id for ids in self._served.values() for id in ids}

            def has_settled() -> bool:
                new = [engine for engine in launcher.arriving() if engine.id not in old]
                awaited = [
                    engine for engine in new if engine.model.source or time.monotonic() < patient_until
                ]
                return not awaited or not worker_runs()

            self._supervisor.wait(has_settled)
            for name, ids in self._plan.models.items():
                if ids and all(id in launcher.failures for id in ids):
                    failed[name] = launcher.failures[ids[0]]
        self._refuse_if_harmful(config, failed)
        self._served = {
            name: self._plan.models.get(name, []) for name in config.models.keys() - failed.keys()
        }

    def commit(self) -> None:
        if self._launcher:
            self._launcher.commit()

    def roll_back(self) -> None:
        if self._launcher:
            self._launcher.roll_back()

    def resign(self) -> None:
        if self._launcher:
            self._launcher.resign()

    def _refuse_if_harmful(self, config: Config, failed: dict[str, str]) -> None:
        """A model that cannot start is only down, unless a change broke it, or no other is left."""
        for name, reason in failed.items():
            is_changed = name in self._served and self._served[name] != self._plan.models.get(name)
            if is_changed or len(failed) == len(config.models):
                raise SetupError(reason)
