"""Watching a backend: what it is, and whether it is up."""

import logging

from gevent.event import Event

from llm_server.backends import Backend, discover
from llm_server.config import BackendConfig, Config
from llm_server.errors import EngineError
from llm_server.generation import EngineInfo
from llm_server.store.connection import Store, StoreError
from llm_server.store.health import forget_holds, report_down, report_up

log = logging.getLogger(__name__)

UP_SECONDS = 2  # between checks
DOWN_SECONDS = 0.5


class Engine:
    """A backend as this worker knows it."""

    def __init__(self, settings: BackendConfig, config: Config, store: Store, worker: str) -> None:
        self.id = settings.id
        self.settings = settings
        self.config = config
        self.needed = True  # by Redis's account: a model routes to it, or it has jobs
        self.store = store
        self._worker = worker
        self._known: tuple[Backend, EngineInfo] | None = None
        self._problem: str | None = "not yet seen"
        self._restarted = False
        self._wake = Event()

    @property
    def current(self) -> tuple[Backend, EngineInfo]:
        assert self._known, "it has no slots until it has been seen"
        return self._known

    @property
    def reachable(self) -> bool:
        return not self._problem

    @property
    def slots(self) -> int:
        return self._known[1].slots if self._known else 0

    def look(self) -> None:
        """Check the engine. One that was down may be another now, so it is probed afresh."""
        try:
            known = self._known
            if self._problem or not known or known[0].config != self.settings or not known[0].check(known[1]):
                self._known = discover(self.settings)
                self._restarted = True  # or may have, while nobody looked
        except Exception as error:
            problem = error.detail if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
            if problem != self._problem:
                log.warning("%s is down: %s", self.settings.root, problem)
            self._problem = problem
        else:
            if self._problem:
                info = self.current[1]
                log.info(
                    "%s is up: %s, %d slots of %d tokens",
                    self.settings.root,
                    info.kind,
                    info.slots,
                    info.context,
                )
            self._problem = None

    def report(self) -> None:
        try:
            if self._restarted:
                forget_holds(self.store, self.id)
                self._restarted = False
            if self._problem:
                self.needed = report_down(self.store, self.id, self._worker, self._problem)
            else:
                self.needed = report_up(self.store, self.id, self._worker, self.current[1])
        except StoreError:
            pass  # the next report makes up for it

    def rest(self) -> None:
        self._wake.wait(DOWN_SECONDS if self._problem else UP_SECONDS)
        self._wake.clear()

    def look_again(self) -> None:
        self._wake.set()
