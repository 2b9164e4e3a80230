"""An RQ worker for one slot of one backend, run as a greenlet.

RQ's own bookkeeping is about 45 Redis commands a job, notices a dead worker after minutes, and cannot stop a
job. The leases in store/ do all three in the steps that schedule the job anyway, so its hooks are emptied.
"""

import logging
from contextlib import suppress
from typing import Any

import gevent
from rq import Queue, SimpleWorker
from rq.exceptions import DeserializationError
from rq.job import Job

from llm_server.errors import EngineError, GatewayError, kind_and_place
from llm_server.store import leases
from llm_server.store.connection import Store, StoreError
from llm_server.store.orders import VERSION, OrderSerializer
from llm_server.store.queue import Failure
from workers.health import Engine
from workers.intake import Intake
from workers.jobs import SlotJob
from workers.outbox import Outbox
from workers.run import Run, Stopped

log = logging.getLogger(__name__)

_OTHER_VERSION = Failure(503, "version_mismatch", "The web server and the worker are of different versions.")


class SlotWorker(SimpleWorker):
    should_run_maintenance_tasks = False

    def __init__(self, store: Store, engine: Engine, intake: Intake, outbox: Outbox) -> None:
        self._store = store
        self._engine = engine
        self._intake = intake
        self._outbox = outbox
        super().__init__(
            [engine.id], connection=store.redis, serializer=OrderSerializer, prepare_for_work=False
        )
        self.log = log.getChild("rq")
        self.log.setLevel(logging.WARNING)

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, Queue] | None:
        while claim := self._intake.next():
            job = SlotJob(claim, self.connection)
            with suppress(DeserializationError):
                if (order := job.args[0]).version == VERSION:
                    job.run = Run(order, claim.lease, self._engine, self._outbox.notify)
                    return job, self.queues[0]
            outcome = leases.Outcome(0, 0, 0, str(claim.lease.hold), failure=_OTHER_VERSION, fault="worker")
            with suppress(StoreError):  # its lease runs out instead
                leases.finish(self._store, [leases.Ending(claim.lease, outcome)])
        return None

    def execute_job(self, job: Job, queue: Queue) -> None:
        assert isinstance(job, SlotJob)
        run = self._outbox.runs[job.run.lease.holder] = job.run
        run.greenlet = gevent.getcurrent()
        error = self._perform(job)
        run.greenlet = None
        self._outbox.end(run, error)

    def _perform(self, job: SlotJob) -> GatewayError | None:
        try:
            job.perform()
        except Stopped as stopped:
            cause: GatewayError = stopped.args[0]
            return cause
        except GatewayError as error:
            if isinstance(error, EngineError):
                log.warning("job %s failed: %s", job.id, error.detail)
                self._engine.look_again()
            return error
        except Exception as error:
            log.error("job %s: %s", job.id, kind_and_place(error))
            return GatewayError(500, "internal_error", "The worker failed. Its log has more.")
        return None

    def _set_connection(self, connection: Any) -> Any:
        return connection  # RQ would raise its time limit to minutes

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    bootstrap = heartbeat = teardown = check_for_suspension = _install_signal_handlers = _nothing
