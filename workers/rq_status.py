"""Shows this process's workers and their queues in RQ's own tools, such as `rq info`.

The real queues and jobs are under `redis_prefix`, where those tools do not look. This writes a copy of their
status to RQ's usual keys once a second, so a request pays no round trip for it. The scheduler never reads the
copy, so no RQ command can harm a job, and the jobs in it are stubs without a prompt.
"""

import logging
import time
from contextlib import suppress
from typing import Any

import gevent
from rq import Queue, worker_registration
from rq.executions import Execution
from rq.job import Job, JobStatus
from rq.utils import current_timestamp

from llm_server.runtime.greenlets import spawn_vital
from llm_server.scheduler.payload import FUNCTION, PayloadSerializer
from llm_server.store.connection import Store, StoreError
from workers.slot import QUEUE_PREFIX, RECENT_JOBS, SlotWorker

log = logging.getLogger(__name__)

PUBLISH_SECONDS = 1
REFRESH_SECONDS = 5  # how often a worker whose status has not changed is written again
TTL_SECONDS = 12  # how long the workers of a killed process stay listed
RECENT_SECONDS = 500  # how long a job counts as finished or failed, which is RQ's default for results
WORKERS_PER_WRITE = 8  # streams wait while a write is being packed, so each is kept short

_STUB_DATA = PayloadSerializer.dumps((FUNCTION, None, (), {}))


class StatusPublisher:
    def __init__(self, store: Store) -> None:
        self._store = store.with_own_connection()
        self._redis = self._store.redis
        self._workers: list[SlotWorker] = []
        self._published: dict[SlotWorker, tuple[str | None, int, int]] = {}
        self._loop = spawn_vital(self._publish_forever)

    def add(self, worker: SlotWorker) -> None:
        # With the prefix "rq:", RQ's set of workers would take the key of the scheduler's own.
        if self._store.names.workers != worker.redis_workers_keys:
            self._workers.append(worker)

    def close(self) -> None:
        """Unlist this process's workers, and the queues that no other process serves."""
        self._loop.kill()
        for worker in self._workers:
            worker.stopped = True
        with suppress(StoreError):  # they expire instead
            self._publish()
            self._unlist_unserved_queues()
        self._store.close()

    def _publish_forever(self) -> None:
        refreshed, failing = 0.0, False
        while True:
            gevent.sleep(PUBLISH_SECONDS)
            try:
                if time.monotonic() - refreshed >= REFRESH_SECONDS:
                    refreshed = time.monotonic()
                    self._published.clear()
                    self._unlist_unserved_queues()
                self._publish()
                failing = False
            except StoreError as error:
                if not failing:
                    log.warning("could not update what `rq info` shows: %s", error)
                failing = True

    def _publish(self) -> None:
        changed = [
            each for each in self._workers if each.stopped or _status(each) != self._published.get(each)
        ]
        for start in range(0, len(changed), WORKERS_PER_WRITE):
            workers = changed[start : start + WORKERS_PER_WRITE]
            statuses = {worker: _status(worker) for worker in workers}
            stopped = [worker for worker in workers if worker.stopped]
            with self._redis.pipeline() as pipeline:
                for worker in workers:
                    _write_worker(worker, pipeline)
                pipeline.execute()
            self._published |= statuses
            for worker in stopped:
                self._workers.remove(worker)
                del self._published[worker]
        for backend, queue in {worker.backend: worker.queues[0] for worker in self._workers}.items():
            self._write_queue(backend, queue)

    def _write_queue(self, backend: str, queue: Queue) -> None:
        jobs = self._redis.lrange(self._store.names.rq_queue + backend, 0, -1)
        workers = [worker for worker in self._workers if worker.backend == backend]
        expiry = current_timestamp() + RECENT_SECONDS
        with self._redis.pipeline() as pipeline:
            pipeline.sadd(queue.redis_queues_keys, queue.key)
            pipeline.delete(queue.key)
            for job in jobs:
                pipeline.rpush(queue.key, _write_stub(job.decode(), JobStatus.QUEUED, queue, pipeline))
            pipeline.expire(queue.key, TTL_SECONDS)
            for registry, ended in (
                (queue.finished_job_registry, [worker.finished_jobs for worker in workers]),
                (queue.failed_job_registry, [worker.failed_jobs for worker in workers]),
            ):
                if ids := [_stub_id(each.popleft()) for each in ended for _ in range(len(each))]:
                    pipeline.zadd(registry.key, dict.fromkeys(ids[-RECENT_JOBS:], expiry))
                    pipeline.zremrangebyrank(registry.key, 0, -RECENT_JOBS - 1)
                    pipeline.expire(registry.key, RECENT_SECONDS)
            pipeline.execute()

    def _unlist_unserved_queues(self) -> None:
        """RQ's lists of queues and workers never expire, so what a killed process left is removed here."""
        for queue in Queue.all(self._redis, serializer=PayloadSerializer):
            if queue.name.startswith(QUEUE_PREFIX):
                worker_registration.clean_worker_registry(queue)
                if not worker_registration.get_keys(queue):
                    queue.delete(delete_jobs=False)


def _status(worker: SlotWorker) -> tuple[str | None, int, int]:
    return worker.job_id, worker.successful_job_count, worker.failed_job_count


def _write_worker(worker: SlotWorker, pipeline: Any) -> None:
    queue = worker.queues[0]
    started = queue.started_job_registry
    if previous := worker.executions.pop(worker.name, None):
        started.remove_execution(previous, pipeline=pipeline)
        pipeline.delete(previous.key, Job.key_for(previous.job_id), worker.executions_key)
    if worker.stopped:
        worker_registration.unregister(worker, pipeline)
        pipeline.delete(worker.key)
        return
    if worker.job_id:
        stub = _write_stub(worker.job_id, JobStatus.STARTED, queue, pipeline)
        execution = worker.executions[worker.name] = Execution(worker.name, stub, pipeline, worker.name)
        if previous and previous.job_id == stub:
            execution.created_at = previous.created_at
        execution.save(TTL_SECONDS, pipeline)
        pipeline.sadd(worker.executions_key, execution.composite_key)
        # Listed for longer than its stub lasts, or RQ would report a killed worker's job as abandoned.
        started.add_execution(execution, pipeline, ttl=TTL_SECONDS + 2)
        pipeline.expire(started.key, TTL_SECONDS)
    worker.write_status(pipeline, TTL_SECONDS)


def _write_stub(job: str, status: JobStatus, queue: Queue, pipeline: Any) -> str:
    """Write what RQ needs to show a job, and return the stub's id."""
    key = Job.key_for(stub := _stub_id(job))
    fields = {"data": _STUB_DATA, "description": FUNCTION, "origin": queue.name, "status": status.value}
    pipeline.hset(key, mapping=fields | {"failure_ttl": RECENT_SECONDS})
    pipeline.expire(key, TTL_SECONDS)
    return stub


def _stub_id(job: str) -> str:
    """Differs from the job's own id, because an empty `redis_prefix` puts real jobs among RQ's keys."""
    return f"llm-{job}"
