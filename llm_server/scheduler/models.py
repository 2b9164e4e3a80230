"""Models and devices as an operator sees them, and what an operator can do to a model."""

from typing import Literal, get_args

from msgspec import Struct

from llm_server.backends.endpoint import LaunchedBackend
from llm_server.config import Config, ModelConfig, mib
from llm_server.errors import GatewayError, not_found
from llm_server.scheduler import devices
from llm_server.scheduler.backends import BackendStatus, read_backends
from llm_server.scheduler.devices import Action, Resident
from llm_server.scheduler.failures import NO_ROOM
from llm_server.store.connection import Store

# A model has the first of these that any of its engines has.
State = Literal["loaded", "loading", "unloading", "unloaded", "drained", "failed", "blocked", "down"]
_HOLDS_MEMORY = ("loading", "loaded", "closing", "stopping")


class EngineView(Struct, frozen=True):
    """One of a model's backends. What is about loading is None for one that is on no device."""

    backend: str
    state: State
    running: int
    error: str | None  # why it is failed, blocked or down
    device: str | None = None
    memory_gb: float | None = None
    pinned: bool = False
    load_seconds: float | None = None  # a moving average
    loads: int | None = None
    loaded_at: float | None = None  # Unix time of the last load that succeeded
    log: str = ""  # the end of that of its last load


class ModelView(Struct, frozen=True):
    name: str
    state: State
    pinned: bool
    engines: list[EngineView]


class DeviceView(Struct, frozen=True):
    name: str
    memory_gb: float
    used_gb: float
    models: list[str]  # those that hold its memory
    up: bool  # some process can load a model on it


class ModelsView(Struct, frozen=True):
    models: list[ModelView]
    devices: list[DeviceView]


def models_view(store: Store, config: Config) -> ModelsView:
    """`config` has the backends that launchers list."""
    residents, statuses = devices.read_residents(store), read_backends(store, config.backends)
    with store.redis.pipeline(transaction=False) as pipe:
        for id in statuses:
            pipe.hget(store.names.backend + id, "log")
        logs = dict(zip(statuses, pipe.execute(), strict=True))
    models = []
    for name, model in config.models.items():
        ids = dict.fromkeys(backend.id for backend in model.backends)
        engines = [_engine_view(id, statuses[id], residents.get(id), logs[id] or b"") for id in ids]
        states = {each.state for each in engines}
        state: State = next((each for each in get_args(State) if each in states), "down")
        models.append(ModelView(name, state, any(each.pinned for each in engines), engines))
    return ModelsView(
        models, [_device_view(name, config, list(residents.values())) for name in config.devices]
    )


def operate(store: Store, config: Config, name: str, action: Action) -> None:
    """Returns at once. The scheduler then makes room, and loads or unloads."""
    if (model := config.models.get(name)) is None:
        raise not_found(f"The model {name[:200]!r}", "model", "model_not_found")
    ids = [backend.id for backend in model.backends]
    if refused := devices.operate(store, ids, action):
        why = NO_ROOM if refused == "pinned" else _why_absent(model)
        raise GatewayError(409, "model_not_loadable", f"Cannot {action} {name}. {why}", param="model")


def _why_absent(model: ModelConfig) -> str:
    if not (model.devices or all(isinstance(backend, LaunchedBackend) for backend in model.backends)):
        return "It is on no device, so the gateway does not load or unload it."
    return next(filter(None, (each.down_reason for each in model.backends)), "Nothing runs its devices.")


def _engine_view(id: str, status: BackendStatus, resident: Resident | None, log: bytes) -> EngineView:
    state: State
    if resident and (resident.phase == "failed" or resident.phase == "blocked"):
        state = resident.phase
    elif resident and resident.has_failed and resident.phase == "unloaded":
        state = "failed"  # it may be tried again, and has not been yet
    elif status.state == "ready" or status.state == "failing":
        state = "loaded"
    elif status.state == "draining":
        state = "drained"
    else:
        state = "down" if status.state == "unchecked" else status.state
    has_problem = state in ("failed", "blocked", "down") or (resident and resident.error)
    error = status.error if has_problem else None
    if not resident:
        return EngineView(id, state, status.busy, error)
    return EngineView(
        backend=id,
        state=state,
        running=status.busy,
        error=error,
        device=resident.device,
        memory_gb=round(resident.memory / 1024, 3),
        pinned=resident.pinned,
        load_seconds=resident.load_ms and round(resident.load_ms / 1000, 2),
        loads=resident.load,
        loaded_at=resident.loaded_at and resident.loaded_at / 1000,
        log=log.decode(errors="replace"),
    )


def _device_view(name: str, config: Config, residents: list[Resident]) -> DeviceView:
    own = sorted((each for each in residents if each.device == name), key=lambda each: each.order)
    holders = [each for each in own if each.phase in _HOLDS_MEMORY]
    return DeviceView(
        name=name,
        memory_gb=round(mib(config.devices[name].memory_gb) / 1024, 3),
        used_gb=round(sum(each.memory for each in holders) / 1024, 3),
        models=[each.engine for each in holders],
        up=any(each.phase != "absent" for each in own),
    )
