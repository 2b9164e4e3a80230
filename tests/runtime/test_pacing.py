import time

import gevent
import pytest

from llm_server.runtime.pacing import take_turn
from tests.prompt.conversations import assistant, engine, prepared, user


@pytest.mark.slow
@pytest.mark.parametrize(
    "messages",
    [[user("q" * 100), assistant("a" * 100)] * 50_000 + [user("?")], [user("word " * 500_000)]],
    ids=["many messages", "one long message"],
)
def test_other_greenlets_timers_fire_while_a_huge_prompt_is_prepared(messages, monkeypatch):
    monkeypatch.setattr(time, "sleep", gevent.sleep)
    job = gevent.spawn(prepared, messages, engines=[engine(10**6)])
    ticks = 0
    while not job.ready():
        gevent.sleep(1e-6)
        ticks += 1
    assert job.get().work.calls[0].messages[-1] == messages[-1]
    assert ticks >= 10


def test_long_steps_take_turns_in_order_and_timers_fire_between_them(monkeypatch):
    monkeypatch.setattr(time, "sleep", gevent.sleep)
    steps = []

    def work(name):
        for _ in range(3):
            take_turn()
            steps.append(name)
            gevent.get_hub().loop.timer(0).start(steps.append, "-")

    jobs = {name: gevent.spawn(work, name) for name in "abcd"}
    gevent.sleep(0)
    jobs["b"].kill()  # one that leaves while it waits holds nobody up
    gevent.joinall(jobs.values(), timeout=10, raise_error=True)
    assert "".join(steps).rstrip("-") == "-".join("acd" * 3)
