"""What the queue, the backends and the workers are doing now. Nothing here changes anything."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct, field

from llm_server.config import Config
from llm_server.scheduler.backends import BackendStatus, read_backends
from llm_server.scheduler.job import Job, JobState
from llm_server.scheduler.leases import WorkerRecord
from llm_server.scheduler.routes import routes_of
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob
from llm_server.usage.aggregation import speeds
from llm_server.usage.tally import Speed

ACCOUNTS = 10  # how many of those with the most jobs are named
PAGE = 500  # jobs in one read, so that other clients of Redis get their turn

# The admin API's words for a BackendState.
ShownState = Literal["up", "failing", "draining", "drained", "down", "unloaded", "loading", "unloading"]


class JobView(Struct):
    id: str
    request: str
    account: str
    key: str
    model: str
    batch: bool
    prompt_tokens: int  # an estimate
    clients: int  # more than one if it is shared; none if it is being stopped
    waited_seconds: float
    paused: bool
    pauses: int
    paused_seconds: float  # in all its pauses
    parts: int  # more than one if its request is spread over slots; each part is listed
    running_seconds: float | None = None
    backend: str | None = None
    slot: int | None = None


class WaitingJob(Struct):
    """The part of a Job by which it is searched for."""

    id: str
    request: str
    account: str
    model: str
    state: JobState


class Load(Struct):
    account: str
    running: int
    waiting: int


class Activity(Struct, frozen=True):
    waiting_count: int
    paused_count: int  # of those
    running: list[JobView]
    waiting: list[JobView]  # those that have waited longest, then batch jobs, and then paused ones
    accounts: list[Load]


class BackendView(Struct, frozen=True):
    id: str
    url: str
    models: list[str]
    state: ShownState
    drained: bool
    kind: str
    upstream_model: str
    context: int | None
    slots: int
    busy: int
    cause: str | None  # why it is down or failing now, even if it is drained too
    error: str | None
    error_at: float | None
    prompt_tokens_per_second: float | None  # of one slot
    completion_tokens_per_second: float | None


class _ListedJob(Struct):
    job: Blob
    clients: int
    parts: int
    began: int  # when its request first got a slot; now, if it has not


class _Listed(Struct):
    now: int
    waiting: int
    paused: int
    jobs: tuple[_ListedJob, ...] = ()
    waiting_by_account: dict[str, int] = field(default_factory=dict)


_ACTIVITY = script("activity", _Listed)


def activity(store: Store, config: Config, waiting: int = 0, only: Sequence[str] = ()) -> Activity:
    """Every running job, up to `waiting` that have not begun, and as many paused ones; or `only` these."""
    pools = {route.pool for route in routes_of(config).values()}
    listed = store.call(_ACTIVITY, pools=pools, most_waiting=waiting, most_accounts=ACCOUNTS, only=only)
    jobs = [_job_view(each, listed.now) for each in listed.jobs]
    running = sorted((job for job in jobs if job.backend), key=lambda job: -(job.running_seconds or 0))
    runs, waits = Counter(job.account for job in running), Counter(listed.waiting_by_account)
    waits.update(job.account for job in jobs if job.paused)
    loads = [Load(name, runs[name], waits[name]) for name, _ in (runs + waits).most_common(ACCOUNTS)]
    return Activity(listed.waiting, listed.paused, running, [job for job in jobs if not job.backend], loads)


def waiting_jobs(store: Store) -> Iterator[WaitingJob]:
    """All of them, in the order of Activity.waiting."""
    ids, decode = store.redis.zrange(store.names.waiting, 0, -1), msgspec.json.Decoder(WaitingJob).decode
    for start in range(0, len(ids), PAGE):
        yield from map(
            decode, filter(None, store.redis.hmget(store.names.job_copies, ids[start : start + PAGE]))
        )


def find_job(store: Store, id: str) -> Job | None:
    stored = store.redis.hget(store.names.job_copies, id)
    return msgspec.json.decode(stored, type=Job) if stored else None


def backend_views(store: Store, config: Config) -> list[BackendView]:
    routes, known_speeds, statuses = routes_of(config), speeds(store), read_backends(store, config.backends)
    views = []
    for id, backend in config.backends.items():
        status, speed = statuses[id], known_speeds.get(id, Speed())
        info = status.info
        views.append(
            BackendView(
                id=id,
                url=backend.url,
                models=[name for name, route in routes.items() if id in route.backends],
                state=_shown_state(status),
                drained=status.state == "draining",
                kind=info.kind if info else backend.kind,
                upstream_model=info.model if info else backend.model,
                context=info.context if info else None,
                slots=info.slots if info else 0,
                busy=status.busy,
                cause=_cause(status),
                error=status.error,
                error_at=status.error_at / 1000 if status.error_at else None,
                prompt_tokens_per_second=_rate(speed.read_tokens, speed.read_ms),
                completion_tokens_per_second=_rate(speed.written_tokens, speed.written_ms),
            )
        )
    return views


def live_workers(store: Store) -> list[WorkerRecord]:
    names = [store.names.worker + name.decode() for name in store.redis.zrange(store.names.workers, 0, -1)]
    stored = store.redis.mget(sorted(names)) if names else []
    return [msgspec.json.decode(record, type=WorkerRecord) for record in stored if record]


def _job_view(listed: _ListedJob, now: int) -> JobView:
    job = msgspec.json.decode(listed.job, type=Job)
    has_slot, paused = job.state in ("leased", "running"), job.state == "paused"
    return JobView(
        id=job.id,
        request=job.request,
        account=job.account,
        key=job.key,
        model=job.model,
        batch=job.batch,
        prompt_tokens=job.prompt,
        clients=listed.clients,
        waited_seconds=(listed.began - job.created) / 1000,
        paused=paused,
        pauses=job.pauses,
        paused_seconds=(job.paused_ms + (now - job.paused_at if paused else 0)) / 1000,
        parts=listed.parts,
        running_seconds=(now - job.started) / 1000 if has_slot else None,
        backend=job.backend if has_slot else None,
        slot=int(job.slot) if has_slot else None,
    )


def _shown_state(status: BackendStatus) -> ShownState:
    if status.state == "draining":
        return "draining" if status.busy else "drained"
    if status.state == "unchecked":
        return "down"
    return "up" if status.state == "ready" else status.state


def _cause(status: BackendStatus) -> str | None:
    if status.health == "unchecked":  # so its last error says nothing of now
        return "No worker has checked it lately, so it gets no jobs."
    return status.error if status.health == "down" or status.state == "failing" else None


def _rate(tokens: float, ms: float) -> float | None:
    return round(tokens * 1000 / ms, 1) if ms > 0 else None
