import time

import gevent
import pytest

from tests.prompt.conversations import assistant, engine, prepared, user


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
