"""Streams on gevent's sockets, as web and worker processes have them."""

import itertools
import time

import gevent
import gevent.socket
import pytest

from llm_server.backends import connect, endpoint
from llm_server.config import BackendConfig
from llm_server.errors import EngineError
from llm_server.generation import Call, Placement, Text, collect
from tests.support.parts import wait_until

CALL = Call(prompt="Hi", max_tokens=30)


@pytest.fixture
def stream(scripted, monkeypatch):
    monkeypatch.setattr(endpoint, "socket", gevent.socket)
    engine, _, info = scripted("vllm", reply=itertools.repeat(" x"))

    def start(**limits):
        return connect(BackendConfig(engine.url, **limits), "vllm").generate(CALL, info, Placement())

    return engine, start


def test_stream_may_last_longer_than_its_limit_on_silence(stream):
    engine, start = stream
    engine.pace = 0.03
    assert collect(start(silence_seconds=0.6)).choices[0].text == " x" * 30


@pytest.mark.parametrize(
    ("fault", "after", "limit"), [("silent", 0, "first_token"), ("chatter", 2, "silence")]
)
def test_silence_ends_a_stream_at_its_own_limit(stream, fault, after, limit):
    engine, start = stream
    engine.fault, engine.fault_after = fault, after
    with gevent.Timeout(30), pytest.raises(EngineError, match="in time"):
        list(start(**{f"{limit}_seconds": 0.1}))
    wait_until(lambda: engine.cancelled == 1)


def test_stall_of_the_gateway_is_not_taken_for_silence_of_the_engine(stream):
    engine, start = stream
    engine.hold(after=1)
    events = start(silence_seconds=0.2)
    next(events)

    def stall():
        engine.release()
        wait_until(lambda: engine.completed)
        time.sleep(0.25)

    gevent.spawn(stall)
    assert collect(events).choices[0].text == " x" * 29


def test_killing_the_greenlet_stops_the_engine(stream):
    engine, start = stream
    engine.hold(after=1)
    events = start()
    assert next(events) == Text(" x")
    reader = gevent.spawn(list, events)
    gevent.sleep(0)
    reader.kill()
    wait_until(lambda: engine.cancelled == 1)
