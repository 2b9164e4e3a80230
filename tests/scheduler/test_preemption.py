"""Who gives a slot up, who gets it, and how choices spread over idle slots."""

import pytest

from llm_server.scheduler.backends import set_drained
from llm_server.scheduler.cancellation import sweep
from llm_server.scheduler.job import BATCH_PRIORITY

BATCH = {"priority": BATCH_PRIORITY, "batch": True}
SIX = {"choices_step": 1, "choices_end": 6, "choices_left": 6}


def start(queue):
    return [lease for lease, _, _ in queue.start()]


def accounts(queue, some):
    return [queue.jobs[lease.job].account for lease in some]


def test_batch_yields_first_then_lower_priority_then_whoever_holds_most(scheduler):
    queue = scheduler(a=5)
    for account, fields in [
        ("one", {}),
        ("two", {}),
        ("two", {}),
        ("low", {"priority": -1}),
        ("batch", BATCH),
    ]:
        queue.submit(account, **fields)
    running, yielded = start(queue), []
    for newcomer in ("a", "b", "c"):
        queue.submit(newcomer)
        (victim,) = queue.offer(running)
        running.remove(victim)
        queue.pause(victim)
        yielded += accounts(queue, [victim])
        assert accounts(queue, start(queue)) == [newcomer]
    assert yielded == ["batch", "low", "two"]


def test_nobody_yields_to_a_lower_priority_or_to_their_own_account(scheduler):
    queue = scheduler()
    queue.submit("long")
    running = start(queue)
    queue.submit("long")
    queue.submit("low", priority=-1)
    assert queue.offer(running, long_turn=True, written=10_000) == []


def test_account_that_comes_later_gets_its_share_and_no_more(scheduler):
    queue = scheduler(a=4)
    for _ in range(4):
        queue.submit("early")
    early = start(queue)
    queue.offer(early, written=50_000)
    for _ in range(4):
        queue.submit("late")
    for written in range(50_100, 50_600, 100):
        for victim in queue.offer(early, written=written):
            early.remove(victim)
            queue.pause(victim, written)
    assert accounts(queue, start(queue)) == ["late", "late"]


def test_begun_replies_take_long_turns_and_a_newcomer_goes_before_them(scheduler):
    queue = scheduler()
    queue.submit("first")
    (first,) = start(queue)
    queue.submit("second")
    queue.pause(*queue.offer([first]))
    second = start(queue)
    assert queue.offer(second, written=5000) == []
    assert queue.offer(second, written=5000, long_turn=True) == second
    assert queue.submit("light").wait_ms < 1000
    queue.pause(*second, written=5000)
    assert [job.account for job in queue.serve()] == ["light", "first", "second"]
    assert [entry.pauses for entry in queue.ledger()] == [0, 1, 1]


def test_paused_job_never_times_out_and_if_abandoned_pays_for_what_it_wrote(scheduler):
    queue = scheduler()
    queue.submit("long", max_wait=1, per_day=10**6)
    request, running = queue.last.request, start(queue)
    queue.submit("light", max_queue=1)
    queue.pause(*queue.offer(running), written=77)
    queue.submit("third", max_queue=1)
    assert queue.redis.zscore(queue.names.waiting, running[0].job) == float("inf")
    sweep(queue.store)
    assert queue.ledger() == []
    queue.leave(request)
    assert [(entry.status, entry.completion_tokens) for entry in queue.ledger()] == [(499, 77)]
    queue.serve()
    assert queue.leftovers() == []


def test_only_a_higher_priority_makes_a_batch_line_start_again(scheduler):
    queue = scheduler()
    queue.submit("one", **BATCH)
    running = start(queue)
    queue.submit("two", **BATCH)
    assert queue.offer(running, "restart") == []
    queue.submit("one")
    assert queue.offer(running, "restart") == running


def test_job_leaves_a_drained_backend_only_if_another_is_ready(scheduler):
    queue = scheduler(a=1, b=1)
    queue.submit("x")
    running = start(queue)
    for backend in "ab":
        set_drained(queue.store, backend, True)
    assert queue.offer(running) == []
    set_drained(queue.store, "b", False)
    queue.pause(*queue.offer(running))
    assert [backend for _, _, backend in queue.start()] == ["b"]


@pytest.mark.parametrize(
    ("fields", "ranges"),
    [
        ({}, [(0, 2), (2, 4), (4, 6)]),
        ({"max_running": 2}, [(0, 3), (3, 6)]),
        ({"choices_step": 3}, [(0, 3), (3, 6)]),
        ({"choices_step": 6}, [(0, 6)]),
    ],
)
def test_choices_spread_over_idle_slots_and_end_as_one_request(scheduler, fields, ranges):
    queue = scheduler(a=2, b=1)
    queue.submit("x", **SIX | fields)
    running = start(queue)
    assert sorted((each.assignment.choices_start, each.assignment.choices_end) for each in running) == ranges
    for lease in running:
        assert queue.ledger() == []
        queue.finish(lease)
    assert [(entry.status, entry.completion_tokens) for entry in queue.ledger()] == [(200, 10 * len(ranges))]
    assert queue.leftovers() == []


def test_running_job_spreads_when_a_slot_falls_idle(scheduler):
    queue = scheduler(a=2)
    queue.submit("other")
    queue.submit("x", **SIX)
    other, many = start(queue)
    assert queue.offer([many], "between", choices_left=5) == []
    queue.finish(other)
    queue.pause(*queue.offer([many], "between", choices_left=5), choices_left=4)
    assert [each.assignment.choices_end for each in start(queue)] == [4, 6]


@pytest.mark.parametrize(("slots", "active", "expected"), [(3, True, 2), (3, False, 3), (1, True, 1)])
def test_long_work_that_cannot_pause_leaves_the_last_slot_while_others_are_active(
    scheduler, slots, active, expected
):
    queue = scheduler(a=slots)
    if active:
        queue.submit("light", unpausable=True)
        queue.serve()
    queue.redis.hset(queue.names.account_load + "heavy", mapping={"ms|m": 90_000, "cost|m": 1, "output|m": 1})
    for _ in range(4):
        queue.submit("heavy", unpausable=True)
    sweep(queue.store)
    assert len(start(queue)) == expected
    queue.submit("light", unpausable=True)
    assert accounts(queue, start(queue)) == ["light"] * (slots - expected)


def test_last_job_that_can_pause_does_not_yield_to_long_work_that_cannot(scheduler):
    queue = scheduler(a=2)
    queue.submit("light")
    queue.serve()
    queue.redis.hset(queue.names.account_load + "heavy", mapping={"ms|m": 90_000, "cost|m": 1, "output|m": 1})
    queue.submit("other", unpausable=True)
    queue.submit("long")
    pausable = start(queue)[1:]
    queue.submit("heavy", unpausable=True, priority=1)
    assert queue.offer(pausable) == []
    queue.submit("light")
    assert queue.offer(pausable) == pausable
