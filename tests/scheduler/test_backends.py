"""Backends are judged by the jobs that they fail and by their speed."""

import msgspec
import pytest

from llm_server.scheduler import leases
from llm_server.scheduler.failures import Failure
from llm_server.usage.tally import Speed

BROKEN = {
    "prompt": 0,
    "completion": 0,
    "failure": Failure(502, "engine_error", "It broke."),
    "fault": "backend",
}


def run(queue, fails):
    """Run every job to its end. Returns the backend of each attempt."""
    attempts = []
    while started := queue.start():
        for lease, job, backend in started:
            attempts.append(backend)
            queue.finish(lease, **BROKEN if fails(job, backend) else {})
    return attempts


def on(*sick):
    return lambda _, backend: backend in sick


def age(queue, backend, ms):
    """As if the backend's last strike were so much longer ago."""
    queue.redis.hincrby(queue.names.backend + backend, "struck_at", -ms)


@pytest.mark.slow
def test_failing_backend_is_taken_out_and_tried_with_one_job_at_growing_intervals(scheduler):
    queue = scheduler(a=4, b=1)
    for _ in range(5):
        queue.submit("x")
    assert run(queue, on("a")).count("a") == 4
    assert (queue.state("a"), [entry.status for entry in queue.ledger()]) == ("failing", [200] * 5)

    def trials(after_ms):
        age(queue, "a", after_ms)
        for _ in range(3):
            queue.submit("x")
        return run(queue, on("a")).count("a")

    queue.redis.hset(
        queue.names.backend + "a", "failed_trials", 4
    )  # intervals that dwarf the test's own time
    assert [trials(ms) for ms in (0, 32_000, 32_000, 32_000, 64_000, 64_000)] == [0, 1, 0, 1, 0, 1]
    age(queue, "a", 300_000)
    queue.submit("x")
    assert (run(queue, on()), queue.state("a")) == (["a"], "ready")
    assert queue.leftovers() == []


def test_job_goes_through_three_sick_backends_to_the_sound_one(scheduler):
    queue = scheduler(a=1, b=1, c=1, d=1)
    queue.submit("x")
    assert run(queue, on("a", "b", "c")) == ["a", "b", "c", "d"]
    assert [entry.status for entry in queue.ledger()] == [200]


@pytest.mark.slow
def test_request_that_fails_everywhere_takes_no_backend_out_until_a_second_account_fails_too(scheduler):
    queue = scheduler(a=2, b=2)
    for _ in range(10):
        queue.submit("poisoner")
    run(queue, on("a", "b"))
    assert [queue.state(each) for each in "ab"] == ["ready", "ready"]
    assert [entry.status for entry in queue.ledger()] == [502] * 10
    for _ in range(3):
        queue.submit("another")
        run(queue, on("a", "b"))
    assert [queue.state(each) for each in "ab"] == ["failing", "failing"]


def test_request_that_fails_on_the_one_backend_that_fits_it_does_not_take_that_out(scheduler):
    queue = scheduler(a=1, b=1)
    for _ in range(5):
        queue.submit("picky", unfit="b,")
    assert (run(queue, on("a")), queue.state("a")) == (["a"] * 5, "ready")


def test_last_backend_is_shown_as_failing_but_keeps_all_its_slots(scheduler):
    queue = scheduler(a=3)
    for _ in range(5):
        queue.submit("x")
    run(queue, on("a"))
    assert queue.state("a") == "failing"
    for _ in range(3):
        queue.submit("x")
    started = queue.start()
    assert len(started) == 3
    queue.finish(started[0][0])
    assert queue.state("a") == "ready"


def test_stalled_job_moves_only_if_it_has_somewhere_to_go_and_its_client_has_no_token(scheduler):
    queue = scheduler(a=3, b=1)
    queue.submit("x", unfit="b,")
    queue.submit("x")
    queue.submit("x", stream=True)
    jobs = sorted((lease for lease, _, _ in queue.start()), key=lambda lease: lease.job)
    leases.emit(queue.store, [(jobs[2], None, b"[1]", b"")])
    assert [leases.report_stall(queue.store, lease, "silent") for lease in jobs] == [False, True, False]


def test_backend_that_has_been_silent_for_long_in_a_good_job_is_allowed_that_silence(scheduler):
    queue = scheduler()
    queue.submit("x")
    queue.finish(queue.start()[0][0], longest_silence=40_000)
    queue.submit("x")
    assert queue.start()[0][0].caution.stall_ms > 120_000


@pytest.mark.parametrize(("prefixes", "expected"), [("", "b"), ("long:9000", "a")])
def test_job_goes_to_the_backend_that_will_answer_soonest(scheduler, prefixes, expected):
    queue = scheduler(a=1, b=1)
    queue.submit("x", unfit="b,")
    queue.finish(queue.start()[0][0], slot_cache="scope 9000 long")
    queue.submit("x", unfit="a,")
    queue.serve()
    speeds = {"a": Speed(1, 20, 1, 200), "b": Speed(1, 1, 1, 10)}
    queue.redis.hset(queue.names.speeds, mapping={id: msgspec.json.encode(its) for id, its in speeds.items()})
    queue.submit("x", prompt=9010, prefixes=prefixes)
    queue.submit("x")
    assert [backend for _, job, backend in queue.start() if job.prompt > 10] == [expected]
    assert queue.redis.zcard(queue.names.waiting) == 0  # the slow one still takes the overflow
