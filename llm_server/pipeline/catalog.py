"""The models on offer: their names, their engines, and what those can do."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

import gevent
from msgspec import Struct
from msgspec.structs import replace

from llm_server import backends
from llm_server.accounts.keys import Account
from llm_server.backends import failures
from llm_server.backends.contract import Backend
from llm_server.backends.endpoint import LaunchedBackend
from llm_server.backends.tasks import tasks_of
from llm_server.config import Config, ModelConfig, ModelTask
from llm_server.errors import EngineError, GatewayError, not_found, unsupported
from llm_server.generation import Call, EngineInfo, Work
from llm_server.scheduler.backends import COLD, BackendState
from llm_server.scheduler.failures import NO_BACKEND, NOT_LOADED
from llm_server.scheduler.heartbeat import Heartbeat
from llm_server.scheduler.routes import Route, routes_of

T = TypeVar("T")

DISCOVERY_SECONDS = 3  # how long a request waits for a worker's first check of a new backend
STATE_CHECK_SECONDS = 0.5
_ABILITIES = {
    "chat": "write text",
    "embedding": "make embeddings",
    "rerank": "rerank documents",
    "transcription": "transcribe audio",
}


class NeverLoaded(Exception):
    """A cold model's engine has never run, so nothing is known of its template or its context."""

    def __init__(self, model: "Model") -> None:
        super().__init__(model.name)
        self.model = model


class Engine(Struct, frozen=True):
    id: str
    backend: Backend
    info: EngineInfo


class Model(Struct, frozen=True):
    name: str
    config: ModelConfig
    route: Route
    engines: tuple[Engine, ...]  # those that a worker has seen, up now or not
    counters: list[Engine]  # those that can count; one that fails goes to the back
    state_of: Callable[[str], BackendState]  # by backend
    tasks: tuple[ModelTask, ...] = ("chat",)  # what it serves, its main task first
    on_device: bool = False

    @property
    def infos(self) -> list[EngineInfo]:
        return [engine.info for engine in self.engines]

    @property
    def is_down(self) -> bool:
        return all(self.state_of(backend) == "down" for backend in self.route.backends)

    @property
    def is_cold(self) -> bool:
        """Whether it can answer only after a load."""
        if not self.on_device:
            return False
        states = set(map(self.state_of, self.route.backends))
        return states.isdisjoint(("ready", "failing")) and not states.isdisjoint(COLD)

    @property
    def counter(self) -> Callable[[Call], int] | None:
        return self._count if self.counters and not self.is_cold else None

    def askable(self, engines: Iterable[Engine]) -> list[Engine]:
        """Those that are not known to be down or cold, the ready ones first."""
        alive = [engine for engine in engines if self.state_of(engine.id) not in ("down", *COLD)]
        return sorted(alive, key=lambda engine: self.state_of(engine.id) != "ready")

    @contextmanager
    def unless_down(self, engine: Engine) -> Iterator[None]:
        """Ends the block with an EngineError if the engine is found to be down meanwhile."""
        asking = gevent.getcurrent()

        def check() -> None:
            if self.state_of(engine.id) == "down":
                asking.throw(failures.unreachable(f"{engine.backend.config.root} is down"))

        with closing(gevent.get_hub().loop.timer(STATE_CHECK_SECONDS, STATE_CHECK_SECONDS)) as timer:
            timer.start(check)
            yield

    def _count(self, call: Call) -> int:
        return self.ask(call, lambda engine: engine.backend.count(call, engine.info))

    def ask(self, call: Call, question: Callable[[Engine], T]) -> T:
        """Put a question to the tokenizer of the first engine that could run the call, and that answers."""
        failure = EngineError(503, "no_backend", "No engine that can count this prompt is up.")
        for engine in self.askable(self.counters):
            if engine.backend.refusal(Work((call,)), engine.info):
                continue
            try:
                with self.unless_down(engine):
                    return question(engine)
            except EngineError as error:
                failure, error.backend = error, engine.id
                self.counters.remove(engine)
                self.counters.append(engine)
        raise failure

    def unfit_for(self, work: Work) -> str:
        """The backends that cannot run `work`, each followed by a comma. Raises the reason if none can."""
        refusals = {engine.id: self._refusal(engine, work) for engine in self.engines}
        reasons = [refusal for refusal in refusals.values() if refusal]
        if reasons and len(reasons) == len(refusals):
            raise reasons[0]
        return "".join([f"{backend}," for backend, refusal in refusals.items() if refusal])

    def _refusal(self, engine: Engine, work: Work) -> GatewayError | None:
        if self.config.strict_fields and (lacking := engine.backend.lacking(work.calls[0], strict=True)):
            return unsupported(lacking[0].param, lacking[0].why)
        return engine.backend.refusal(work, engine.info)


class Catalog:
    def __init__(self, config: Config, heartbeat: Heartbeat) -> None:
        self._config = config
        self._heartbeat = heartbeat
        self._routes = routes_of(config)
        self._names = {
            alias: name for name, model in config.models.items() for alias in (name, *model.aliases)
        }
        self._models: dict[str, Model] = {}
        self._seen: object = None

    def names_for(self, account: Account) -> dict[str, str]:
        """Each name that the account can list, and the model that it stands for."""
        return {
            alias: name
            for name, model in self._config.models.items()
            if self.allows(account, name)
            for alias in (model.shown_as(name), *model.aliases)
            if alias != "*"
        }

    def serving(self, task: ModelTask) -> list[str]:
        return [name for name in self._config.models if task in self.known(name).tasks]

    def split(self, asked: str) -> tuple[str, str]:
        """A model's name and a document cache's, from MODEL or MODEL@NAME."""
        model, _, cache = asked.partition("@")
        return (asked, "") if asked in self._names else (model, cache)

    def resolve(self, asked: str, account: Account, task: ModelTask = "chat") -> str:
        """The configured name of the model that a client asked for. With no name, `task` chooses one."""
        name = (self._names.get(asked) or self._names.get("*")) if asked else self._best_for(task, account)
        if name is None or not self.allows(account, name):
            raise not_found(f"For this key, the model {asked[:200]!r}", "model", "model_not_found")
        return name

    def model(self, name: str) -> Model:
        """A configured model with its engines, or a 503 if no worker has seen any of them.

        Raises NeverLoaded if it has to be loaded first.
        """
        model = self.known(name)
        if model.is_down:  # the last beat may be older than what /readyz has told the client
            self._heartbeat.notice_recovery(model.route.backends)
            model = self.known(name)
        deadline = time.monotonic() + DISCOVERY_SECONDS
        while not model.engines:
            if model.is_cold:
                raise NeverLoaded(model)
            if model.is_down or time.monotonic() > deadline:
                raise self.why_down(name)
            time.sleep(0.1)
            model = self.known(name)
        return model

    def why_down(self, name: str) -> GatewayError:
        """The 503 for a model with no engine up, which has the cause if its load has failed."""
        model = self.known(name)
        cause = model.on_device and self._heartbeat.why_not_loaded(model.route.backends)
        return (replace(NOT_LOADED, message=NOT_LOADED.message % cause) if cause else NO_BACKEND).error()

    def is_stand_in(self, name: str, asked: str) -> bool:
        """Whether the model `name` answers as a fallback of the one that was asked for."""
        asked = self.split(asked)[0]
        return bool(asked) and (self._names.get(asked) or self._names.get("*")) != name

    def known(self, name: str) -> Model:
        infos = self._heartbeat.engines
        if infos is not self._seen:
            self._models, self._seen = {}, infos
        if name not in self._models:
            config = self._config.models[name]
            engines = [
                Engine(backend.id, backends.connect(backend, infos[backend.id].kind), infos[backend.id])
                for backend in config.backends
                if backend.id in infos
            ]
            counters = [engine for engine in engines if engine.info.counts]
            route, state_of = self._routes[name], self._heartbeat.state_of
            tasks = tasks_of(config, [engine.info for engine in engines])
            on_device = bool(config.devices) or any(isinstance(b, LaunchedBackend) for b in config.backends)
            self._models[name] = Model(
                name, config, route, tuple(engines), counters, state_of, tasks, on_device
            )
        return self._models[name]

    def _best_for(self, task: ModelTask, account: Account) -> str | None:
        """The account's first model with this main task; else its first that serves it; else its first."""
        others = []
        for name in self._config.models:
            if self.allows(account, name):
                if (model := self.known(name)).tasks[0] == task:
                    return name
                others.append(model)
        return min(others, key=lambda model: task not in model.tasks).name if others else None

    def wrong_task(self, model: Model, account: Account, task: ModelTask) -> GatewayError:
        """The refusal for a model that does not serve `task`, naming one of the account's that does."""
        best = self.known(self._best_for(task, account) or model.name)
        advice = "No model of this account's can"
        if task in best.tasks:
            advice = f"Use {best.config.shown_as(best.name)!r}"
        why = f"this model's task is {model.tasks[0]}, so it cannot {_ABILITIES[task]}. {advice}"
        return unsupported("model", why)

    def allows(self, account: Account, name: str) -> bool:
        """Whether the account may use a configured model: both its tier and its own list must allow it."""
        tier = self._config.tiers.get(account.tier)
        return tier is not None and self._is_in(tier.models, name) and self._is_in(account.models, name)

    def _is_in(self, listed: tuple[str, ...] | None, name: str) -> bool:
        """No list stands for every model."""
        return not listed or any(self._names.get(each) == name for each in listed)
