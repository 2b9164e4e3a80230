"""An RQ worker for one slot of one backend, run as a greenlet.

RQ's work loop runs the jobs. Its bookkeeping would cost about 45 Redis commands a job, notices a dead worker
only after minutes, and cannot stop a job. So the scheduler's leases track jobs, and this worker keeps its
state and counts in memory, from where rq_status.py publishes them.
"""

import logging
import os
import secrets
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

import gevent
from rq import Queue, SimpleWorker, worker_registration
from rq.exceptions import DeserializationError
from rq.job import Job
from rq.utils import now
from rq.worker import WorkerStatus

from llm_server.errors import EngineError, GatewayError, kind_and_place
from llm_server.runtime.pacing import before_pass_over
from llm_server.scheduler import leases
from llm_server.scheduler.failures import MODEL_LOADED, Failure
from llm_server.scheduler.payload import VERSION, PayloadSerializer
from llm_server.store.connection import Store, StoreError
from workers.health import BackendMonitor
from workers.intake import Intake
from workers.jobs import SlotJob
from workers.outbox import Outbox
from workers.run import Run, Stopped

log = logging.getLogger(__name__)

QUEUE_PREFIX = "llm-server:"  # of the queue names that RQ's tools show
RECENT_JOBS = 1000  # the most finished jobs, and the most failed ones, that those tools list for a queue

_OTHER_VERSION = Failure(503, "version_mismatch", "The web server and the worker are of different versions.")


class SlotWorker(SimpleWorker):
    should_run_maintenance_tasks = False  # the scheduler's sweep recovers abandoned jobs

    def __init__(self, store: Store, monitor: BackendMonitor, intake: Intake, outbox: Outbox) -> None:
        self._store = store
        self._monitor = monitor
        self._intake = intake
        self._outbox = outbox
        super().__init__(
            [f"{QUEUE_PREFIX}{store.server.redis_prefix}{monitor.id}"],
            name=secrets.token_hex(6),
            connection=store.redis,
            serializer=PayloadSerializer,
            prepare_for_work=False,  # it would rename a Redis connection that the process shares
        )
        self.hostname, self.pid, self.birth_date = socket.gethostname(), os.getpid(), now()
        self.backend = monitor.id
        self.job_id: str | None = None
        self.stopped = False
        # The ids of the jobs that have ended since the last publication.
        self.finished_jobs: deque[str] = deque(maxlen=RECENT_JOBS)
        self.failed_jobs: deque[str] = deque(maxlen=RECENT_JOBS)
        self.log = log.getChild("rq")
        self.log.setLevel(logging.WARNING)

    def write_status(self, pipeline: Any, ttl: int) -> None:
        """Add the commands that register this worker with RQ for `ttl` seconds to a pipeline."""
        self.last_heartbeat = now()
        status = {
            "state": (WorkerStatus.BUSY if self.job_id else WorkerStatus.IDLE).value,
            "successful_job_count": self.successful_job_count,
            "failed_job_count": self.failed_job_count,
            "total_working_time": self.total_working_time,
        }
        pipeline.hset(self.key, mapping=self.serialize() | status)
        super().heartbeat(ttl, pipeline)
        worker_registration.register(self, pipeline)

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, Queue] | None:
        while claim := self._intake.next():
            job = SlotJob(claim, self.connection)
            before_pass_over(len(claim.data))  # decoding it
            is_empty = False  # it has only waited for its model: see pipeline/cold.py
            with suppress(DeserializationError):
                if (payload := job.args[0]).version == VERSION and payload.work.calls:
                    before_pass_over(len(claim.data))  # encoding it for the engine
                    job.run = Run(payload, claim, self._monitor, self._outbox)
                    return job, self.queues[0]
                is_empty = payload.version == VERSION
            outcome = leases.Outcome(0, 0, 0, str(claim.lease.slot_cache), failure=MODEL_LOADED)
            if not is_empty:
                outcome.failure, outcome.fault = _OTHER_VERSION, "worker"
            with suppress(StoreError):  # the job then ends when its lease expires
                leases.finish(
                    self._store, [leases.Ending(claim.lease.job, claim.lease.fencing_token, outcome)]
                )
            self._count(claim.lease.job, failed=not is_empty)
        return None

    def execute_job(self, job: Job, queue: Queue) -> None:
        assert isinstance(job, SlotJob)
        run = self._outbox.runs[job.run.lease.fencing_token] = job.run
        run.greenlet = gevent.getcurrent()
        self.job_id, started = job.id, time.monotonic()
        error = self._perform(job)
        run.greenlet = None
        self._outbox.end(run, error)
        self.job_id = None
        self.total_working_time += time.monotonic() - started
        self._count(job.id, failed=error is not None)
        job.forget_payload()

    def teardown(self) -> None:
        self.stopped = True

    def _count(self, job_id: str, *, failed: bool) -> None:
        self.failed_job_count += failed
        self.successful_job_count += not failed
        (self.failed_jobs if failed else self.finished_jobs).append(job_id)

    def _perform(self, job: SlotJob) -> GatewayError | None:
        try:
            job.perform()
        except Stopped as stopped:
            cause: GatewayError = stopped.args[0]
            return cause
        except GatewayError as error:
            if isinstance(error, EngineError):
                log.warning("job %s failed: %s", job.id, error.detail)
                self._monitor.note_failure(error)
            return error
        except Exception as error:
            log.error("job %s: %s", job.id, kind_and_place(error))
            message = "The worker failed. Its log has more."
            return GatewayError(500, "internal_error", message, detail=f"unexpected {type(error).__name__}")
        return None

    def _set_connection(self, connection: Any) -> Any:
        return connection  # RQ would raise the shared connection's socket timeout to minutes

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    # Each would cost every job a round trip to Redis.
    heartbeat = check_for_suspension = _nothing
    # The process handles signals and logging for all its slots, and takes no commands from RQ.
    bootstrap = _install_signal_handlers = _nothing
