"""Background responses. A driver copies the reply's events to Redis, where any process can follow them."""

import math
import time
from collections.abc import Iterator
from itertools import chain

import msgspec
from msgspec import Struct
from msgspec.json import encode

from llm_server.api.causes import FailedRequest, report_failure
from llm_server.api.drivers import FAULT_ATTEMPTS, backoff_delays, is_engine_fault, is_transient
from llm_server.api.failures import as_gateway_error
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.api.responses.record import Record, decode_record
from llm_server.api.responses.transcript import Transcript
from llm_server.config import DAY
from llm_server.errors import GatewayError, not_found
from llm_server.generation import Done, Event, Request
from llm_server.pipeline.admission import Delivery
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.reply import Reply, Waiting
from llm_server.records.base import LeaseLost, RecordLease
from llm_server.records.responses import Responses
from llm_server.store.connection import StoreError
from llm_server.usage.ids import retry_id

STARTED = b"[]"  # an empty list of events, which marks that the response has got a slot
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.03, 0.5

_decode_events = msgspec.json.Decoder(list[Event]).decode


class BackgroundWork(Struct, frozen=True):
    """The stored request, from which another process can run the response again."""

    request: Request
    stream: bool
    read_cache: bool = True
    write_cache: bool = True


class ResponseDriver:
    def __init__(self, pipeline: Pipeline, lease: RecordLease, account: str, record: Record) -> None:
        self._pipeline = pipeline
        self._store = Responses(pipeline.store, pipeline.config)
        self._lease = lease
        self._account = account
        self._transcript = Transcript(record, after=math.inf)
        self._started = False
        self._request_id = retry_id(lease.id)  # of the latest attempt

    def run(self, job: BackgroundWork, reply: Reply | None = None) -> None:
        """Run the response, with retries. `reply` is the first attempt, if it was already submitted."""
        faults = 0
        if reply:
            self._request_id = reply.request_id
        for pause in backoff_delays():
            try:
                with reply or self._submit(job) as attempt:
                    return self._copy(attempt)
            except (LeaseLost, StoreError):
                raise
            except Exception as raised:
                error, reply = as_gateway_error(raised), None
            faults += is_engine_fault(error)
            retryable = is_transient(error) or (is_engine_fault(error) and faults < FAULT_ATTEMPTS)
            late = time.time() > self._transcript.record["created_at"] + DAY
            if self._transcript.output or late or not retryable:
                self._fail(error, job.request.model)
                return self._finish()
            time.sleep(pause)
        return None

    def resume(self, job: bytes, *, cancelled: bool) -> None:
        runs, _ = self._store.events(self._lease.id)
        self._started = bool(runs)
        self._transcript.add(chain.from_iterable(_decode_events(run) for _, run in enumerate_yielding(runs)))
        if cancelled:
            self._transcript.close("cancelled")
        elif self._transcript.output:
            # Another attempt would write another reply, and a client may have read the start of this one.
            message = "The server stopped before the response was whole. Create it again."
            self._fail(GatewayError(503, "web_lost", message), self._transcript.record["model"])
        else:
            return self.run(msgspec.json.decode(job, type=BackgroundWork))
        return self._finish()

    def _fail(self, error: GatewayError, model: str) -> None:
        self._transcript.fail(error)
        failed = FailedRequest(
            id=self._request_id,
            route="POST /v1/responses",
            account=self._account,
            asked_model=model,
            ms=round((time.time() - self._transcript.record["created_at"]) * 1000),
        )
        report_failure(self._pipeline, failed, error)

    def _submit(self, job: BackgroundWork) -> Reply:
        self._request_id = retry_id(self._lease.id)
        caller = self._pipeline.callers.by_account(self._account)
        delivery = Delivery(self._request_id, job.stream, job.read_cache, job.write_cache, patient=True)
        return self._pipeline.submit(job.request, caller, delivery)

    def _copy(self, reply: Reply) -> None:
        reply.follow_place()
        self._mark_started(reply.waiting)
        for run in reply.batches(keepalive_seconds=1):
            if isinstance(run, Waiting):
                self._mark_started(run)
                continue
            self._transcript.add(run)
            if run and isinstance(run[-1], Done):
                self._transcript.complete()
                self._finish(encode(run))
            else:
                self._store.append(self._lease, encode(run))
                self._started = True

    def _mark_started(self, waiting: Waiting) -> None:
        if waiting.ahead is None and not self._started:
            self._store.append(self._lease, STARTED)
            self._started = True

    def _finish(self, events: bytes = b"") -> None:
        record, output = encode(self._transcript.record), encode(self._transcript.output)
        self._store.finish(self._lease, self._account, events, record, output)


def resume(pipeline: Pipeline, lease: RecordLease) -> None:
    store = Responses(pipeline.store, pipeline.config)
    account, record, job, cancel = store.read(lease.id, "account", "record", "request", "cancel")
    if job:
        ResponseDriver(pipeline, lease, account.decode(), decode_record(record)).resume(
            job, cancelled=bool(cancel)
        )


def follow(pipeline: Pipeline, record: Record, after: int) -> Iterator[bytes]:
    """A background response's stream, from the event after `after` to its end."""
    store, server, id = Responses(pipeline.store, pipeline.config), pipeline.config.server, record["id"]
    transcript = Transcript(record, after)
    transcript.write_status("created", "queued")
    transcript.write_status("queued", "queued")
    yield transcript.frames()
    read, active, last_event_at, last_write_at = 0, True, time.monotonic(), time.monotonic()
    try:
        while active:
            runs, active = store.events(id, read)
            if runs and not read:
                transcript.write_status("in_progress", "in_progress")
            transcript.add(chain.from_iterable(_decode_events(run) for _, run in enumerate_yielding(runs)))
            read, now = read + len(runs), time.monotonic()
            if runs:
                last_event_at = now
            if frames := transcript.frames():
                last_write_at = now
                yield frames
            elif server.stream_comments and now - last_write_at >= server.stream_comment_seconds:
                last_write_at = now
                yield b": running\n\n" if read else b": queued\n\n"
            if active:
                time.sleep(min(max(MIN_POLL_SECONDS, (now - last_event_at) / 4), MAX_POLL_SECONDS))
        if not (ended := store.read(id, "record")[0]):
            raise missing_response(id)
        transcript.record = decode_record(ended)
        transcript.close(transcript.record["status"])
        transcript.write_final_events()
    except (GatewayError, StoreError) as error:
        transcript.interrupt(as_gateway_error(error))
    yield transcript.frames()


def missing_response(id: str) -> GatewayError:
    return not_found(f"The response {id[:100]!r}")
