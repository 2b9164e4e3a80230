"""Background responses. A driver copies the reply's events to Redis, where any process can follow them."""

import math
import time
from collections.abc import Iterator
from itertools import chain

import msgspec
from msgspec import Struct
from msgspec.json import encode

from llm_server.api.drivers import FAULT_ATTEMPTS, is_engine_fault, pauses, will_pass
from llm_server.api.failures import as_gateway_error
from llm_server.api.fields.reading import paced
from llm_server.api.responses.request import Record
from llm_server.api.responses.transcript import Transcript
from llm_server.config import DAY
from llm_server.errors import GatewayError, not_found
from llm_server.generation import Done, Event, Request
from llm_server.pipeline import Pipeline
from llm_server.reply import Reply, Waiting
from llm_server.store.connection import StoreError
from llm_server.store.records import Lease, LeaseLost
from llm_server.store.responses import Responses
from llm_server.terms import Delivery, new_request_id

STARTED = b"[]"  # a run of no events, which says that the response has had a slot
QUICKEST_POLL, SLOWEST_POLL = 0.03, 0.5

_decode_events = msgspec.json.Decoder(list[Event]).decode
decode_record = msgspec.json.Decoder(Record).decode


class Job(Struct, frozen=True):
    """What it takes to run a response again."""

    request: Request
    stream: bool
    read_cache: bool = True
    write_cache: bool = True


class Driver:
    def __init__(self, pipeline: Pipeline, lease: Lease, account: str, record: Record) -> None:
        self._pipeline = pipeline
        self._store = Responses(pipeline.store, pipeline.config)
        self._lease = lease
        self._account = account
        self._transcript = Transcript(record, after=math.inf)
        self._started = False

    def run(self, job: Job, reply: Reply | None = None) -> None:
        """`reply`: the first attempt, if that is under way."""
        faults = 0
        for pause in pauses():
            try:
                with reply or self._submit(job) as attempt:
                    return self._copy(attempt)
            except (LeaseLost, StoreError):
                raise
            except Exception as raised:
                error, reply = as_gateway_error(raised), None
            faults += is_engine_fault(error)
            hopeful = will_pass(error) or (is_engine_fault(error) and faults < FAULT_ATTEMPTS)
            late = time.time() > self._transcript.record["created_at"] + DAY
            if self._transcript.output or late or not hopeful:
                self._transcript.fail(error)
                return self._finish()
            time.sleep(pause)
        return None

    def resume(self, job: bytes, *, cancelled: bool) -> None:
        runs, _ = self._store.events(self._lease.id)
        self._started = bool(runs)
        self._transcript.add(chain.from_iterable(_decode_events(run) for _, run in paced(runs)))
        if cancelled:
            self._transcript.close("cancelled")
        elif self._transcript.output:
            # Another attempt would write another reply, and a client may have read the start of this one.
            message = "The server stopped before the response was whole. Create it again."
            self._transcript.fail(GatewayError(503, "web_lost", message))
        else:
            return self.run(msgspec.json.decode(job, type=Job))
        return self._finish()

    def _submit(self, job: Job) -> Reply:
        caller = self._pipeline.callers.by_account(self._account)
        delivery = Delivery(new_request_id(), job.stream, job.read_cache, job.write_cache, patient=True)
        return self._pipeline.submit(job.request, caller, delivery)

    def _copy(self, reply: Reply) -> None:
        reply.follow_place()
        self._note(reply.waiting)
        for run in reply.batches(patience=1):
            if isinstance(run, Waiting):
                self._note(run)
                continue
            self._transcript.add(run)
            if run and isinstance(run[-1], Done):
                self._transcript.complete()
                self._finish(encode(run))
            else:
                self._store.append(self._lease, encode(run))
                self._started = True

    def _note(self, waiting: Waiting) -> None:
        if waiting.ahead is None and not self._started:
            self._store.append(self._lease, STARTED)
            self._started = True

    def _finish(self, events: bytes = b"") -> None:
        record, output = encode(self._transcript.record), encode(self._transcript.output)
        self._store.finish(self._lease, self._account, events, record, output)


def resume(pipeline: Pipeline, lease: Lease) -> None:
    store = Responses(pipeline.store, pipeline.config)
    account, record, job, cancel = store.read(lease.id, "account", "record", "request", "cancel")
    if job:
        Driver(pipeline, lease, account.decode(), decode_record(record)).resume(job, cancelled=bool(cancel))


def follow(pipeline: Pipeline, record: Record, after: int) -> Iterator[bytes]:
    """A background response's stream, from the event after `after` to its end."""
    store, server, id = Responses(pipeline.store, pipeline.config), pipeline.config.server, record["id"]
    transcript = Transcript(record, after)
    transcript.announce("created", "queued")
    transcript.announce("queued", "queued")
    yield transcript.frames()
    read, active, news, wrote = 0, True, time.monotonic(), time.monotonic()
    try:
        while active:
            runs, active = store.events(id, read)
            if runs and not read:
                transcript.announce("in_progress", "in_progress")
            transcript.add(chain.from_iterable(_decode_events(run) for _, run in paced(runs)))
            read, now = read + len(runs), time.monotonic()
            if runs:
                news = now
            if frames := transcript.frames():
                wrote = now
                yield frames
            elif server.stream_comments and now - wrote >= server.stream_comment_seconds:
                wrote = now
                yield b": running\n\n" if read else b": queued\n\n"
            if active:
                time.sleep(min(max(QUICKEST_POLL, (now - news) / 4), SLOWEST_POLL))
        if not (ended := store.read(id, "record")[0]):
            raise missing_response(id)
        transcript.record = decode_record(ended)
        transcript.close(transcript.record["status"])
        transcript.sign_off()
    except (GatewayError, StoreError) as error:
        transcript.interrupt(as_gateway_error(error))
    yield transcript.frames()


def missing_response(id: str) -> GatewayError:
    return not_found(f"The response {id[:100]!r}")
