"""A reply that is interrupted at random points equals the one that is not.

The real job code, outbox and scripts run here against the scripted engine, one attempt after another.
"""

import random
import secrets
from types import SimpleNamespace
from unittest import mock

import gevent
import msgspec
import pytest
from msgspec import structs

from llm_server.backends import discover, failures
from llm_server.config import BackendConfig, Config
from llm_server.errors import GatewayError
from llm_server.generation import Event, Message, Tool, Toolset, collect
from llm_server.scheduler import leases, messages, scripts
from llm_server.scheduler.job import Offer
from llm_server.scheduler.payload import VERSION, JobPayload
from tests.prompt.conversations import WORDS, prepared
from tests.support.scheduler import WEB, Scheduler
from tests.support.scripted import Reply, ScriptedEngine
from workers import jobs
from workers.outbox import Outbox
from workers.pause_budget import PauseBudget
from workers.run import Run

decode_events = msgspec.json.Decoder(list[Event]).decode


class Killed(BaseException):
    pass


class Interrupted(Run):
    """At each event from its engine, something may happen to it."""

    draw = None

    def note_progress(self):
        super().note_progress()
        happening = self.draw.choices(["nothing", "tick", "pause", "fault", "kill"], [60, 20, 12, 1, 1])[0]
        if happening == "tick":
            self._sender._urgent.set()
            gevent.sleep(0.001)
        elif happening == "pause":
            self.pause_wanted, self.offer = True, Offer("inside", True, self.choices_left)
        elif happening == "fault":
            raise failures.cut_off("scripted")
        elif happening == "kill":
            raise Killed


def drawn_request(draw, engine):
    def words(count):
        return "*:" + "".join(
            draw.choice([" ", " ", " ", "\n\n", ", "]) + draw.choice(WORDS) for _ in range(count)
        )

    kind = draw.choice(["chat", "thinking", "tools", "instruct", "described", "raw", "prefill"])
    text = words(25)
    fields = {"n": draw.choice([1, 1, 2]), "messages": [Message.of("user", "Hi")]}
    engine.reply = Reply(text, words(15)) if kind == "thinking" else text
    if kind in ("tools", "described"):
        fields["toolset"] = Toolset((Tool("look"),))
    if kind in ("instruct", "described"):
        fields["model"] = {"prompt_format": "instruct"}
    if kind == "described":
        engine.reply = msgspec.json.encode({"final_answer": text}).decode()
    elif draw.random() < 0.5:
        fields |= draw.choice([{"stop": ("old mills", "the river")}, {"max_tokens": 20}])
    if kind == "raw":
        fields |= {"messages": [], "prompts": ("One ", "Two ")}
    if kind == "prefill":
        fields["messages"].append(Message.of("assistant", "*:"))
    if kind in ("raw", "chat") and "\n" not in text:
        fields["logprobs"] = 1
    return fields


def run_to_end(queue, monitor, payload, run_class, monkeypatch):
    """What a stream and a waiter for the whole reply each get, and how many attempts it took."""
    entry = {"entry": secrets.token_hex(4), "read": True, "share": True, "payload": payload}
    with queue.redis.pubsub() as inbox:
        inbox.subscribe(queue.names.inbox + WEB)
        inbox.get_message(timeout=10)
        requests = []
        for stream in (True, False):
            queue.submit("x", stream=stream, **entry)
            requests.append(queue.last.request.encode())
        attempts = 0
        while queue.redis.llen(queue.names.rq_queue + "a"):
            attempts += 1
            attempt(queue, monitor, payload, run_class, monkeypatch)
        events = {request: [] for request in requests}
        queue.redis.publish(queue.names.inbox + WEB, "end")
        while (message := inbox.get_message(timeout=10)["data"]) != b"end":
            for request, body in messages.unpack(message):
                events[request.encode()] += read(queue, chr(body[0]), body[1:])
    for request in requests:
        queue.leave(request.decode())
    return [None if None in its else collect(its) for its in events.values()], attempts


def attempt(queue, monitor, payload, run_class, monkeypatch):
    (claim,) = leases.take(queue.store, "a", secrets.token_hex(8), 1, 1)
    outbox = Outbox(queue.store)
    run = run_class(payload, leases.complete_claim(queue.store, claim), monitor, outbox)
    outbox.runs[run.lease.fencing_token] = run
    monkeypatch.setattr(jobs, "get_current_job", lambda: SimpleNamespace(run=run))
    error = None
    try:
        jobs.generate(payload)
    except Killed:
        outbox.close()
        return queue.expire(run.lease)
    except GatewayError as raised:
        error = raised
    outbox.end(run, error)
    while outbox.runs:
        gevent.sleep(0.001)
    return outbox.close()


def read(queue, kind, body):
    if kind == scripts.FAILURE:
        return [None]
    pieces = [body]
    if kind == scripts.LOG_AND_LAST_EVENTS:
        log, _, last = body.partition(b" ")
        pieces = [*queue.redis.lrange(queue.names.event_log + msgspec.json.decode(log)["name"], 0, -1), last]
    return [event for piece in pieces for event in decode_events(piece)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_reply_that_is_interrupted_at_random_points_equals_the_one_that_is_not(redis_url, monkeypatch, seed):
    draw = Interrupted.draw = random.Random(seed)
    queue, compared, interruptions = Scheduler(redis_url, a=1), 0, 0
    with ScriptedEngine(slots=1, has_tools=True) as engine:
        current = discover(BackendConfig(engine.url))
        monitor = SimpleNamespace(id="a", current=current, config=Config(), pause_budget=PauseBudget())
        for _ in range(14):
            fields = drawn_request(draw, engine)
            ready = prepared(engines=[current[1]], **fields)
            payload = JobPayload(VERSION, ready.work, "m", "x", "s", (), ready.prompt_tokens, True, True)
            (expected, _), _ = run_to_end(queue, monitor, payload, Run, monkeypatch)
            results, attempts = run_to_end(queue, monitor, payload, Interrupted, monkeypatch)
            if results == [None, None]:
                continue  # three faults in a row, or one where it cannot go on: both readers were told so
            for result in results:
                assert result.choices == expected.choices, fields
                assert result.usage.prompt_tokens == expected.usage.prompt_tokens
                if "stop" not in fields:  # how far an engine writes past a stop string varies
                    assert result.usage.completion_tokens == expected.usage.completion_tokens
            compared, interruptions = compared + 1, interruptions + attempts - 1
    assert compared >= 9 and interruptions >= 30
    assert queue.leftovers() == []
    queue.store.close()


@pytest.fixture
def by_hand(redis_url, monkeypatch):
    """Submits a stream of these prompts. Gives its queue, its engine, and a function that runs an attempt."""
    queue = Scheduler(redis_url, a=1)
    with ScriptedEngine(slots=1) as engine:
        monitor = SimpleNamespace(id="a", current=discover(BackendConfig(engine.url)), config=Config())

        def submit(*prompts, **fields):
            work = prepared(engines=[monitor.current[1]], messages=[], prompts=prompts).work
            payload = JobPayload(VERSION, work, "m", "x", "s", (), 10, live=True)
            queue.submit("x", stream=True, payload=payload, **fields)
            return queue, engine, lambda run=Run: attempt(queue, monitor, payload, run, monkeypatch)

        yield submit
    queue.store.close()


def test_part_whose_worker_is_lost_just_as_it_ends_writes_nothing_more(by_hand):
    class Part(Run):
        def __init__(self, payload, claim, *rest):
            assignment = structs.replace(claim.lease.assignment, is_part=True)
            lease = structs.replace(claim.lease, assignment=assignment)
            super().__init__(payload, structs.replace(claim, lease=lease), *rest)

    queue, engine, run_attempt = by_hand("One", "Two", choices_end=1)
    with mock.patch.object(leases, "finish") as finish:
        run_attempt(Part)
    queue.expire(finish.call_args.args[1][0])
    run_attempt(Part)
    assert [seen.prompt for seen in engine.requests] == ["One"]
    assert [entry.status for entry in queue.ledger()] == [200]


def test_stream_whose_journal_is_lost_while_it_runs_fails_rather_than_go_on_with_a_gap(by_hand):
    class LosesJournal(Run):
        def note_progress(self):
            super().note_progress()
            if self.events_heard == 3:
                self.flush()
                queue.redis.delete(queue.names.journal + self.lease.fencing_token)
            elif self.events_heard == 5:
                raise failures.cut_off("scripted")

    queue, _, run_attempt = by_hand("One")
    run_attempt(LosesJournal)
    (claim,) = leases.take(queue.store, "a", "second", 1, 1)
    assert leases.complete_claim(queue.store, claim) is None
    queue.expire(claim.lease)
    assert [entry.code for entry in queue.ledger()] == ["worker_lost"]
    assert queue.leftovers() == []
