"""The models on offer: their names, their engines, and what those can do."""

import time
from collections.abc import Callable

from msgspec import Struct

from llm_server import backends
from llm_server.backends.contract import Backend
from llm_server.config import Config, ModelConfig
from llm_server.errors import EngineError, not_found
from llm_server.generation import Call, EngineInfo, Work
from llm_server.store.accounts import Account
from llm_server.store.presence import Presence
from llm_server.store.queue import no_backend
from llm_server.store.routes import Route, routes_of

DISCOVERY_SECONDS = 3  # how long a request waits for a worker's first look at a new backend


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

    @property
    def infos(self) -> list[EngineInfo]:
        return [engine.info for engine in self.engines]

    @property
    def counter(self) -> Callable[[Call], int] | None:
        return self._count if self.counters else None

    def _count(self, call: Call) -> int:
        failure = EngineError(503, "no_backend", "No engine that can count this prompt is up.")
        for engine in self.counters[:]:
            if engine.backend.refusal(Work((call,)), engine.info):
                continue
            try:
                return engine.backend.count(call, engine.info)
            except EngineError as error:
                failure = error
                self.counters.remove(engine)
                self.counters.append(engine)
        raise failure

    def unfit_for(self, work: Work) -> str:
        """The backends that cannot run `work`, each followed by a comma. Raises the reason if none can."""
        refusals = {engine.id: engine.backend.refusal(work, engine.info) for engine in self.engines}
        reasons = [refusal for refusal in refusals.values() if refusal]
        if len(reasons) == len(refusals):
            raise reasons[0]
        return "".join([f"{backend}," for backend, refusal in refusals.items() if refusal])


class Catalog:
    def __init__(self, config: Config, presence: Presence) -> None:
        self._config = config
        self._presence = presence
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
            if self._allows(account, name)
            for alias in (model.shown_as(name), *model.aliases)
            if alias != "*"
        }

    def split(self, asked: str) -> tuple[str, str]:
        """A model's name and a document cache's, from MODEL or MODEL@NAME."""
        model, _, cache = asked.partition("@")
        return (asked, "") if asked in self._names else (model, cache)

    def resolve(self, asked: str, account: Account) -> str:
        """The configured name of the model that a client asked for. No name means the account's first."""
        if asked:
            name = self._names.get(asked) or self._names.get("*")
        else:
            name = next((name for name in self._config.models if self._allows(account, name)), None)
        if name is None or not self._allows(account, name):
            raise not_found(f"For this key, the model {asked[:200]!r}", "model", "model_not_found")
        return name

    def model(self, name: str) -> Model:
        """A configured model with its engines, or a 503 if no worker has seen any of them."""
        model = self.known(name)
        deadline = time.monotonic() + DISCOVERY_SECONDS
        while not model.engines:
            if time.monotonic() > deadline:
                raise no_backend()
            time.sleep(0.1)
            model = self.known(name)
        return model

    def known(self, name: str) -> Model:
        infos = self._presence.engines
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
            self._models[name] = Model(name, config, self._routes[name], tuple(engines), counters)
        return self._models[name]

    def _allows(self, account: Account, name: str) -> bool:
        return not account.models or any(self._names.get(allowed) == name for allowed in account.models)
