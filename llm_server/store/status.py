"""The state of the service as anyone may see it: no account, address or backend is named."""

from msgspec import Struct
from redis.exceptions import OutOfMemoryError

from llm_server.config import Config
from llm_server.store.connection import Store
from llm_server.store.routes import routes_of


class ModelStatus(Struct, frozen=True):
    id: str
    ready: bool
    context: int | None
    slots: int
    running: int
    estimated_wait_sec: float


class QueueStatus(Struct, frozen=True):
    waiting: int
    running: int
    estimated_wait_sec: float  # for a caller with nothing in the queue, at the slowest model


class Status(Struct, frozen=True):
    ready: bool  # a worker and a backend are up, and Redis has room
    workers: int
    running_model: str | None  # the model of a running job, or else the first that is ready
    models: list[ModelStatus]
    queue: QueueStatus


def public_status(store: Store, config: Config) -> Status:
    routes = routes_of(config)
    args = [arg for name, route in routes.items() for arg in (name, route.pool, ",".join(route.backends))]
    waiting, running, workers, newest, *rows = store.run("status", *args)
    models = []
    for (name, model), (slots, busy, context, wait) in zip(config.models.items(), rows, strict=True):
        context = min(filter(None, (context, model.context)), default=None)
        models.append(
            ModelStatus(model.shown_as(name), slots > 0, context, slots, busy, round(wait / 1000, 1))
        )
    ready = [model.id for model in models if model.ready]
    busiest = config.models.get(newest.decode())
    return Status(
        ready=bool(workers and ready) and has_room(store),
        workers=workers,
        running_model=busiest.shown_as(newest.decode()) if busiest else next(iter(ready), None),
        models=models,
        queue=QueueStatus(waiting, running, max((model.estimated_wait_sec for model in models), default=0)),
    )


def check_room(store: Store) -> None:
    """Raises if Redis is out of memory, since it then admits no request."""
    store.run("room")


def has_room(store: Store) -> bool:
    try:
        check_room(store)
    except OutOfMemoryError:
        return False
    return True
