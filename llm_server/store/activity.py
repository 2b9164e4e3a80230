"""What the queue, the backends and the workers are doing now. Nothing here changes anything."""

from collections import Counter
from typing import Literal

import msgspec
from msgspec import Struct

from llm_server.config import Config
from llm_server.generation import EngineInfo
from llm_server.store.connection import Store
from llm_server.store.folding import speeds
from llm_server.store.leases import WorkerRecord
from llm_server.store.routes import routes_of
from llm_server.store.tally import Speed

ACCOUNTS = 10  # how many of those with the most jobs are named


class Job(Struct):
    id: str
    request: str
    account: str
    key: str
    model: str
    batch: bool
    prompt_tokens: int  # an estimate
    clients: int  # more than one if it is shared; none if it is being stopped
    waited_seconds: float
    running_seconds: float | None = None
    backend: str | None = None
    slot: int | None = None


class Owner(Struct, frozen=True):
    request: str
    account: str


class Load(Struct):
    account: str
    running: int
    waiting: int


class Activity(Struct, frozen=True):
    waiting_count: int
    running: list[Job]
    waiting: list[Job]  # those that have waited longest, and then batch jobs
    accounts: list[Load]


class BackendState(Struct, frozen=True):
    id: str
    url: str
    models: list[str]
    state: Literal["up", "draining", "drained", "down"]
    drained: bool
    kind: str
    upstream_model: str
    context: int | None
    slots: int
    busy: int
    error: str | None
    error_at: float | None
    prompt_tokens_per_second: float | None  # of one slot
    completion_tokens_per_second: float | None


def activity(store: Store, config: Config, waiting: int = 0) -> Activity:
    """Every running job, and up to `waiting` of the others."""
    pools = {route.pool for route in routes_of(config).values()}
    count, stored, depths = store.run("activity", waiting, ACCOUNTS, *pools)
    jobs = msgspec.json.decode(b"[%s]" % b",".join(stored), type=list[Job])
    running = sorted((job for job in jobs if job.backend), key=lambda job: -(job.running_seconds or 0))
    runs = Counter(job.account for job in running)
    waits = Counter(dict(zip(map(bytes.decode, depths[::2]), depths[1::2], strict=True)))
    loads = [Load(name, runs[name], waits[name]) for name, _ in (runs + waits).most_common(ACCOUNTS)]
    return Activity(count, running, [job for job in jobs if not job.backend], loads)


def owner_of(store: Store, job: str) -> Owner | None:
    stored = store.redis.hget(store.names.job + job, "job")
    return msgspec.json.decode(stored, type=Owner) if stored else None


def backend_states(store: Store, config: Config) -> list[BackendState]:
    routes, known = routes_of(config), speeds(store)
    with store.redis.pipeline(transaction=False) as pipe:
        pipe.time()
        for name in config.backends:
            pipe.hmget(store.names.backend + name, "up_until", "drained", "info", "error", "error_at")
            pipe.hlen(store.names.busy + name)
        (seconds, _), *rows = pipe.execute()
    states = []
    for backend, row, busy in zip(config.backends.values(), rows[::2], rows[1::2], strict=True):
        up_until, drained, stored, error, error_at = row
        info = msgspec.json.decode(stored, type=EngineInfo) if stored else None
        speed = known.get(backend.id, Speed())
        up = int(up_until or 0) > seconds * 1000
        states.append(
            BackendState(
                id=backend.id,
                url=backend.url,
                models=[name for name, route in routes.items() if backend.id in route.backends],
                state=("draining" if busy else "drained") if drained else "up" if up else "down",
                drained=bool(drained),
                kind=info.kind if info else backend.kind,
                upstream_model=info.model if info else backend.model,
                context=info.context if info else None,
                slots=info.slots if info else 0,
                busy=busy,
                error=error.decode(errors="replace") if error else None,
                error_at=int(error_at) / 1000 if error_at else None,
                prompt_tokens_per_second=_rate(speed.read_tokens, speed.read_ms),
                completion_tokens_per_second=_rate(speed.written_tokens, speed.written_ms),
            )
        )
    return states


def live_workers(store: Store) -> list[WorkerRecord]:
    names = [store.names.worker + name.decode() for name in store.redis.zrange(store.names.workers, 0, -1)]
    stored = store.redis.mget(sorted(names)) if names else []
    return [msgspec.json.decode(record, type=WorkerRecord) for record in stored if record]


def _rate(tokens: float, ms: float) -> float | None:
    return round(tokens * 1000 / ms, 1) if ms > 0 else None
