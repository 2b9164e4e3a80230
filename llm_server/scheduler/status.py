"""The state of the service as anyone may see it: no account, address or backend is named."""

from typing import Literal

from msgspec import Struct, field

from llm_server.backends.tasks import tasks_of
from llm_server.config import Config, ModelTask
from llm_server.scheduler.backends import COLD, BackendState, read_backends
from llm_server.scheduler.devices import read_residents
from llm_server.scheduler.routes import routes_of
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store
from llm_server.store.memory import has_memory

ModelState = Literal["loaded", "loading", "cold", "down"]


class ModelStatus(Struct, frozen=True):
    id: str
    task: ModelTask
    ready: bool  # it can answer, if only after a load
    context: int | None
    slots: int
    running: int
    estimated_wait_sec: float
    state: ModelState


class QueueStatus(Struct, frozen=True):
    waiting: int
    running: int
    estimated_wait_sec: float  # for a caller with nothing in the queue, at the slowest model that is loaded
    paused: int  # of those that are waiting


class Status(Struct, frozen=True):
    ready: bool  # a worker and a backend are up, and Redis has memory
    workers: int
    running_model: str | None  # the model of a running job, or else the first that is ready
    models: list[ModelStatus]
    queue: QueueStatus


class _Queue(Struct):
    waiting: int
    running: int
    paused: int
    workers: int
    wait_ms: dict[str, int] = field(default_factory=dict)  # a newcomer's, by model
    newest_model: str = ""  # of the job that got a slot last


_STATUS = script("status", _Queue)


def public_status(store: Store, config: Config) -> Status:
    routes = routes_of(config)
    queue, backends = store.call(_STATUS, routes=routes), read_backends(store, config.backends)
    infos = {id: info for id, backend in backends.items() if (info := backend.info)}
    cold = {id for id, backend in backends.items() if backend.state in COLD}
    if cold:  # one whose last load failed is not known to answer
        cold -= {id for id, resident in read_residents(store).items() if resident.has_failed}
    models = []
    for name, model in config.models.items():
        seen = [id for id in routes[name].backends if id in infos]
        in_service = [id for id in seen if backends[id].state == "ready"] or [
            id for id in seen if backends[id].state == "failing"
        ]
        slots = sum(infos[id].slots for id in in_service)
        coming = [backends[id].state for id in routes[name].backends if id in cold]
        models.append(
            ModelStatus(
                id=model.shown_as(name),
                task=tasks_of(model, [infos[id] for id in seen])[0],
                ready=slots > 0 or bool(coming),
                context=min(filter(None, (model.context, *(infos[id].context for id in seen))), default=None),
                slots=slots,
                running=sum(backends[id].busy for id in seen),
                estimated_wait_sec=round(queue.wait_ms[name] / 1000, 1),
                state=_state(slots, coming),
            )
        )
    loaded = [model.id for model in models if model.state == "loaded"]
    newest = config.models.get(queue.newest_model)
    longest_wait = max(
        (model.estimated_wait_sec for model in models if model.state in ("loaded", "down")), default=0
    )
    return Status(
        ready=bool(queue.workers) and any(model.ready for model in models) and has_memory(store),
        workers=queue.workers,
        running_model=newest.shown_as(queue.newest_model) if newest else next(iter(loaded), None),
        models=models,
        queue=QueueStatus(queue.waiting, queue.running, longest_wait, queue.paused),
    )


def _state(slots: int, coming: list[BackendState]) -> ModelState:
    """`coming` are the states of the model's cold backends."""
    if slots:
        return "loaded"
    if not coming:
        return "down"
    return "loading" if "loading" in coming else "cold"
