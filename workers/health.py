"""Watching a backend: what it is, and whether it is up."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import gevent
from gevent.event import Event

from llm_server.backends import Backend, discover
from llm_server.config import BackendConfig, Config
from llm_server.errors import EngineError
from llm_server.generation import EngineInfo
from llm_server.runtime.greenlets import spawn_vital
from llm_server.scheduler.backends import clear_slot_caches, note_refused_fields, report_down, report_up
from llm_server.store.connection import Store, StoreError
from workers.pause_budget import PauseBudget

log = logging.getLogger(__name__)

UP_SECONDS = 2  # between checks
DOWN_SECONDS = 0.5


class BackendMonitor:
    """A backend as this worker knows it."""

    def __init__(self, settings: BackendConfig, config: Config, store: Store, worker: str) -> None:
        self.id = settings.id
        self.settings = settings
        self.config = config
        self.needed = True  # as Redis last said: a model routes to it, or it has jobs
        self.store = store
        self.heard_at = 0.0  # when the engine last sent something for one of this worker's jobs
        self.down_because: str | None = None  # set while it is known to be unreachable, frozen or loading
        self.pause_budget = PauseBudget()
        self._checked = False
        self._load: int | None = None  # the one that was checked, for a backend on a device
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

    def check(self) -> None:
        """Check the engine. One that was down may be another now, so it is probed afresh."""
        try:
            known = self._known
            if self._problem or not known or known[0].config != self.settings or not known[0].check(known[1]):
                self._known = self._discover()
                self._restarted = True  # or may have, since it was last checked
        except Exception as error:
            problem = error.detail if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
            if problem != self._problem and self._expects_up:
                log.warning("%s is down: %s", self.settings.root, problem)
            self._problem = problem
            silent = isinstance(error, EngineError) and (error.down or error.code == "engine_timeout")
            self.down_because = problem if silent else None
        else:
            if self._problem and self._expects_up:
                info = self.current[1]
                log.info(
                    "%s is up: %s, %d slots of %d tokens",
                    self.settings.root,
                    info.kind,
                    info.slots,
                    info.context,
                )
            self._problem = self.down_because = None
        self._checked = True

    def report(self) -> None:
        try:
            if self._restarted:
                clear_slot_caches(self.store, self.id)
                self._restarted = False
            if self._problem:
                self.needed = report_down(self.store, self.id, self._worker, self._problem, self._load)
            else:
                self.needed = report_up(self.store, self.id, self._worker, self.current[1], self._load)
        except StoreError:
            pass  # the next report makes up for it

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Repeat the latest verdict meanwhile, so that it does not lapse while a slow check is under way."""

        def repeat() -> None:
            while True:
                gevent.sleep(UP_SECONDS)
                if self._checked:
                    self.report()

        repeating = spawn_vital(repeat)
        try:
            yield
        finally:
            repeating.kill(block=False)

    def note_failure(self, error: EngineError) -> None:
        """The engine has failed a job."""
        if error.down:
            self._problem = error.detail
        self.check_soon()

    def note_refused(self, fields: Sequence[str]) -> None:
        """The engine has said that it knows no such fields."""
        with suppress(StoreError):  # it will say so again
            if note_refused_fields(self.store, self.id, fields):
                log.info("%s refuses %s, which will be left out", self.settings.root, ", ".join(fields))

    def wait_for_next_check(self) -> None:
        self._wake.wait(DOWN_SECONDS if self._problem else UP_SECONDS)
        self._wake.clear()

    def check_soon(self) -> None:
        self._wake.set()

    @property
    def _expects_up(self) -> bool:
        """Whether its going down or coming up is news for the log."""
        return True

    def _discover(self) -> tuple[Backend, EngineInfo]:
        return discover(self.settings)
