"""Runs a batch to its end, resuming from its saved progress."""

import logging
import time
from contextlib import closing, suppress
from itertools import chain

from gevent.lock import Semaphore

from llm_server.api.batch.feeder import Feeder
from llm_server.api.batch.journal import Journal
from llm_server.api.batch.plan import Plan, write_plan
from llm_server.config import DAY
from llm_server.pipeline.core import Pipeline
from llm_server.records import disk
from llm_server.records.base import LeaseLost, RecordLease
from llm_server.records.batches import Batches, Problem, batch_of
from llm_server.records.files import FileRecord, Files
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.connection import StoreError

log = logging.getLogger(__name__)

# By the reason why a batch stopped: its final status, and the error for each line that did not run.
_ENDINGS = {
    "": ("completed", "", ""),
    "cancelled": ("cancelled", "batch_cancelled", "The batch was cancelled before this request had run."),
    "expired": ("expired", "batch_expired", "The batch's 24 hours ended before this request had run."),
    "full": (
        "completed",
        "storage_quota_exceeded",
        "This request was not run, since the account's files had passed its quota (max_file_bytes).",
    ),
}


def drive(checking: Semaphore, pipeline: Pipeline, lease: RecordLease) -> None:
    """`checking` limits a process to validating one file at a time, since that takes memory for each line."""
    BatchDriver(pipeline, lease, checking).run()


class BatchDriver:
    def __init__(self, pipeline: Pipeline, lease: RecordLease, checking: Semaphore) -> None:
        self._pipeline = pipeline
        self._checking = checking
        self._lease = lease
        self._batches = Batches(pipeline.store, pipeline.config)
        self._files = Files(pipeline.store, pipeline.config)
        record, cancel = self._batches.read(lease.id, "record", "cancel")
        if not record:
            raise LeaseLost
        self._batch = batch_of(record, cancel)
        self._source = self._files.path(self._batch.input_file_id)
        self._folder = self._files.path(lease.id)
        self._journal = Journal(self._batches, lease, self._batch, self._folder)

    def run(self) -> None:
        try:
            self._run_to_end()
        except BaseException:  # also when its greenlet is killed
            with suppress(StoreError):
                self._remove_late_writes()
            raise

    def _remove_late_writes(self) -> None:
        """A batch can be deleted, or ended by another driver, while this one is still writing."""
        if not self._batches.is_active(self._batch.id):
            ids = [self._batch.id, *self._batch.progress.files.values()]
            disk.remove_unwanted(self._pipeline.store, self._folder.parent, ids)

    def _run_to_end(self) -> None:
        batch = self._batch
        try:
            with closing(self._journal):
                self._run()
        except (LeaseLost, StoreError):
            raise
        except Exception as error:
            # A full or unmounted disk may recover, so retry later. A deleted input file fails the batch.
            gone = self._source.parent.is_dir() and not self._source.exists()
            if not gone and time.time() < batch.expires_at + DAY:
                raise
            reason = error if isinstance(error, OSError) else type(error).__name__
            log.error("%s failed. files_dir must be the same for every web process: %s", batch.id, reason)
            batch.problems = [Problem("files_unavailable", "The server could not use this batch's files.")]
            batch.progress.files = {}
        batch.become("failed" if batch.problems else _ENDINGS[batch.progress.ending][0])
        self._batches.finish(self._lease, batch)
        disk.remove(self._folder.parent, [batch.id])

    def _run(self) -> None:
        batch = self._batch
        self._files.require_room()
        if not (batch.plan and (self._folder / batch.plan).exists() and self._journal.intact()):
            self._validate()
            if batch.problems:
                return
        if not batch.progress.files:
            with self._source.open("rb") as source, (self._folder / batch.plan).open("rb") as order:
                self._answer_all(Plan(source, order))
        for kind, id in batch.progress.files.items():
            self._files.require_room(sum(batch.progress.segments[kind].values()))
            size = disk.in_thread(self._journal.gather, kind, self._files.path(id))
            now, seconds = int(time.time()), batch.output_seconds
            file = FileRecord(id, size, now, now + int(seconds), f"{batch.id}_{kind}.jsonl", "batch_output")
            self._files.publish(batch.account, file, seconds, self._lease)

    def _validate(self) -> None:
        batch, plan = self._batch, f"{self._lease.token}.plan"
        self._journal.start_again()
        with self._checking:
            report = write_plan(
                self._source, self._folder / plan, batch.endpoint, self._pipeline.config.limits
            )
        batch.problems = report.problems
        if not report.problems:
            batch.plan, batch.total, batch.model = plan, report.total, report.model
            if "cancelling" not in batch.times:
                batch.become("in_progress")
            self._journal.save()

    def _answer_all(self, plan: Plan) -> None:
        batch, journal, progress = self._batch, self._journal, self._batch.progress
        if "cancelling" in batch.times:
            progress.ending = "cancelled"
        else:
            progress.ending = Feeder(self._pipeline, batch, plan, journal).run()
        _, code, message = _ENDINGS[progress.ending]
        fresh = (journal.take() for _ in range(progress.next, batch.total))
        for index in chain(journal.unanswered(), fresh):
            journal.skip(index, plan.line(index).custom_id, code, message)
            if index % 20 == 0:
                yield_to_loop()
        # Save the result files' ids first, so that a driver that takes over writes the same files.
        progress.files = {kind: self._files.new_id() for kind in progress.segments}
        if progress.ending != "cancelled":
            batch.become("finalizing")
        journal.save()
