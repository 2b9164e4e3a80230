"""What becomes of a job that has begun when its engine, its worker or one of its keys is lost."""

import msgspec
import pytest

from llm_server.generation import Usage
from llm_server.scheduler import leases
from llm_server.scheduler.cancellation import sweep
from llm_server.scheduler.failures import WORKER_LOST
from llm_server.scheduler.job import BATCH_PRIORITY
from llm_server.scheduler.journal import Progress

SIX = {"choices_step": 1, "choices_end": 6, "choices_left": 6}
PIECE = msgspec.json.encode(Progress(0, Usage(), 0, 0, 0, []))


def start(queue):
    return [lease for lease, _, _ in queue.start()]


def write(queue, lease):
    leases.emit(queue.store, [(lease, None, b"[]", PIECE)])


def fail(queue, lease, fault, **outcome):
    queue.finish(lease, failure=WORKER_LOST, fault=fault, **outcome)


def codes(queue):
    return [entry.code for entry in queue.ledger()]


@pytest.mark.parametrize("journaled", [False, True])
def test_job_that_starts_again_and_always_fails_at_the_same_place_is_given_up(scheduler, journaled):
    queue = scheduler()
    queue.submit("x")
    for _ in range(3):
        (lease,) = start(queue)
        if journaled:
            write(queue, lease)
        fail(queue, lease, "worker", completion=100)
        for resumed in start(queue) if journaled else []:
            fail(queue, resumed, "unfit", completion=100)
    assert codes(queue) == ["worker_lost"]
    assert queue.leftovers() == []


def test_stream_that_makes_headway_outlives_any_number_of_killed_workers(scheduler):
    queue = scheduler()
    queue.submit("x", stream=True)
    for written in range(100, 600, 100):
        (lease,) = start(queue)
        write(queue, lease)
        queue.offer([lease], written=written)
        queue.expire(lease)
    queue.leave(queue.last.request)
    assert [(entry.code, entry.completion_tokens) for entry in queue.ledger()] == [("client_left", 500)]


@pytest.mark.parametrize(("anywhere", "asked"), [(False, 3), (True, 1)])
def test_unseen_reply_that_no_engine_can_continue_starts_again(scheduler, anywhere, asked):
    queue = scheduler(a=1, b=1, c=1)
    queue.submit("x")
    (lease,) = start(queue)
    write(queue, lease)
    queue.expire(lease)
    for _ in range(asked):
        (lease,) = start(queue)
        assert queue.redis.exists(queue.names.journal + lease.fencing_token)
        fail(queue, lease, "unfit", cannot_continue=anywhere)
    (lease,) = start(queue)
    assert not queue.redis.exists(queue.names.journal + lease.fencing_token)
    queue.finish(lease)
    assert codes(queue) == [""]


@pytest.mark.parametrize("fields", [{}, SIX])
def test_batch_line_that_a_request_joins_while_it_runs_is_paused_at_that_ones_priority(scheduler, fields):
    queue, twin = scheduler(a=2 if fields else 1), {"entry": "e", "read": True, "share": True}
    queue.submit("batch", priority=BATCH_PRIORITY, batch=True, **twin | fields)
    running = start(queue)
    assert queue.submit("person", **twin).cache == "shared"
    for _ in running:
        queue.submit("urgent", priority=1)
    queue.submit("low", priority=-1)
    for lease in running:
        queue.pause(lease)
    assert [job.account for job in queue.serve()] == [
        *["urgent"] * len(running),
        *["batch"] * len(running),
        "low",
    ]
    assert queue.leftovers() == []


@pytest.mark.parametrize("state", ["leased", "running"])
@pytest.mark.parametrize("suffix", ["", "-1"])
def test_split_job_fails_alone_if_the_hash_of_its_root_or_a_part_is_lost(scheduler, state, suffix):
    queue = scheduler(a=3)
    queue.submit("x", stream=True, **SIX)
    lost, running = queue.last.id + suffix, start(queue) if state == "running" else []
    for lease in running:
        write(queue, lease)
    queue.redis.delete(queue.names.job + lost)
    for lease in running:
        queue.finish(lease)
        queue.expire(lease)
    queue.serve()
    assert codes(queue) == ["job_lost"]
    assert queue.leftovers() == []


def test_paused_stream_whose_journal_is_lost_does_not_start_again(scheduler):
    queue = scheduler()
    queue.submit("x", stream=True)
    (lease,) = start(queue)
    write(queue, lease)
    queue.pause(lease)
    queue.redis.delete(queue.names.journal + lease.job)
    assert start(queue) == []
    assert codes(queue) == ["job_lost"]
    assert queue.leftovers() == []


def test_outage_ends_a_split_job_whose_parts_wait_in_different_queues(scheduler):
    queue = scheduler(a=1, b=1)
    queue.submit("x", **SIX)
    first, second = start(queue)
    for lease, fault in [(first, "backend"), (second, "down")]:
        write(queue, lease)
        fail(queue, lease, fault)
    fail(queue, *start(queue), "down")
    names = queue.redis.zrange(queue.names.queues, 0, -1)
    assert len(names) == 2
    queue.redis.hset(queue.names.outages, mapping=dict.fromkeys(names, 0))
    sweep(queue.store)
    assert codes(queue) == ["no_backend"]
    assert not queue.redis.exists(queue.names.outages)
    assert queue.leftovers() == []
