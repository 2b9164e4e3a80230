"""Jobs go to the backend that has read their prefix, although its slots have long held other prompts."""

from collections import Counter

import msgspec
import pytest

from llm_server.scheduler import leases
from llm_server.usage.tally import Speed


def prompt(*pieces, tokens=1000):
    """The fields of a prompt of so many tokens for each piece."""
    prefixes = [f"{''.join(pieces[:end])}:{end * tokens}" for end in range(len(pieces), 0, -1)]
    return {"prefixes": " ".join(prefixes), "prompt": len(pieces) * tokens}


def run(queue, fields, **outcome):
    queue.submit("x", **fields)
    ((lease, _, backend),) = queue.start()
    queue.finish(lease, **outcome)
    return backend


def test_chats_that_take_turns_each_stay_on_one_backend(scheduler):
    queue = scheduler(a=1, b=1, c=1)
    homes = {chat: run(queue, prompt(chat)) for chat in "stuvwxy"}
    assert sorted(Counter(homes.values()).values()) == [2, 2, 3]
    for turns in ("1", "12", "123"):
        assert {chat: run(queue, prompt(chat, *turns)) for chat in sorted(homes, reverse=True)} == homes


def test_popular_prefix_spreads_over_the_backends_even_when_they_are_idle(scheduler):
    queue = scheduler(a=4, b=4, c=4)
    served = Counter(run(queue, prompt("system", f"question{number}")) for number in range(45))
    assert len(served) == 3 and max(served.values()) <= 1.25 * 15


def test_prefix_attracts_nothing_to_an_overloaded_backend(scheduler):
    queue = scheduler(a=32, b=32, c=32)
    for _ in range(18):
        queue.submit("x", **prompt("document"))
    load = Counter(backend for _, _, backend in queue.start())
    assert len(load) > 1 and max(load.values()) <= 12


def test_long_prompt_keeps_others_away_only_until_its_first_token(scheduler):
    queue = scheduler(a=32, b=32)
    queue.submit("x", stream=True, **prompt("long", tokens=50_000))
    ((reading, _, home),) = queue.start()
    for chat in "stu":
        queue.submit("x", **prompt(chat))
    assert home not in [backend for _, _, backend in queue.start()]
    leases.emit(queue.store, [(reading, None, b"[]", b"")])
    queue.submit("x", **prompt("v"))
    assert [backend for _, _, backend in queue.start()] == [home]


def test_backend_that_looked_slow_while_it_was_crowded_is_not_shunned(scheduler):
    queue = scheduler(a=8, b=8)
    assert {run(queue, prompt(chat), first=100, completion=1) for chat in "st"} == {"a", "b"}
    speeds = {"a": Speed(1000, 9000, 0, 0), "b": Speed(1000, 100, 0, 0)}
    queue.redis.hset(queue.names.speeds, mapping={id: msgspec.json.encode(its) for id, its in speeds.items()})
    assert {run(queue, prompt(chat)) for chat in "uv"} == {"a", "b"}


def test_freed_slot_goes_to_the_job_whose_prefix_its_engine_has(scheduler):
    queue = scheduler(a=1, b=1)
    homes = {run(queue, prompt(chat)): chat for chat in "st"}
    queue.submit("other")
    queue.submit("other")
    running = {backend: lease for lease, _, backend in queue.start()}
    for backend in "ab":
        queue.submit("x", **prompt(homes[backend], "1"))
    queue.finish(running["b"])
    assert [(job.id, backend) for _, job, backend in queue.start()] == [(queue.last.id, "b")]


@pytest.mark.parametrize(
    ("reading_ms", "cached", "waits"), [(600_000, 1, True), (50, 1, False), (600_000, 0, False)]
)
def test_job_waits_for_its_backend_only_if_that_is_known_to_be_sooner(scheduler, reading_ms, cached, waits):
    queue = scheduler(a=1, b=1)
    home, _ = (run(queue, prompt(chat), first=reading_ms, cached=cached) for chat in "st")
    queue.submit("x", **prompt("s", "busy"))
    ((busy, _, backend),) = queue.start()
    assert backend == home
    queue.submit("x", **prompt("s", "1"))
    assert len(queue.start()) == (not waits)
    if waits:
        queue.submit("other")
        ((lease, job, _),) = queue.start()
        assert job.account == "other"
        queue.finish(lease)
        queue.finish(busy, cached=1000)
        assert [(job.account, backend) for _, job, backend in queue.start()] == [("x", home)]


def test_horizon_follows_the_cached_tokens_that_the_engine_reports(scheduler):
    queue = scheduler(a=1, b=1)
    queue.redis.hset(queue.names.backend + "b", "drained", 1)

    def horizon():
        return float(queue.redis.hget(queue.names.backend + "a", "horizon") or "inf")

    for chat in "stuvw":
        run(queue, prompt(chat))
    run(queue, prompt("s", "1"))
    assert horizon() == float("inf"), "an engine that reports no reuse may only be silent about it"
    run(queue, prompt("s", "1", "2"), cached=2000)
    run(queue, prompt("t", "1"))
    forgetful = horizon()
    assert forgetful < 20_000
    for number in range(20):
        run(queue, prompt(f"other{number}"))
    run(queue, prompt("u", "1"), cached=1000)
    assert horizon() > 20_000


def test_model_with_one_backend_keeps_no_index(scheduler):
    queue = scheduler(a=2)
    run(queue, prompt("s", "1"))
    assert not queue.redis.exists(queue.names.prefix_index + "a")
