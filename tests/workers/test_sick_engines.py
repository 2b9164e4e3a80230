"""Engines that pass their health checks and still do no good work."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_server.scheduler.activity import backend_views
from tests.support.gateway import sse_data, streamed_text
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.scripted_http import Refused

HELLO = "Hello from the scripted engine."


def views(gateway):
    return backend_views(gateway.store, gateway.config)


def states(gateway):
    return [view.state for view in views(gateway)]


def whole_streams(gateway, count, clients=8):
    with ThreadPoolExecutor(clients) as pool:
        texts = pool.map(lambda _: streamed_text(sse_data(gateway.chat(stream=True))), range(count))
        return list(texts).count(HELLO)


@pytest.mark.parametrize("faults", [["cut"], ["500"] * 3, ["cut", "error", "garbage"]], ids="-".join)
def test_sick_engines_beside_a_sound_one_are_taken_out_and_come_back_when_mended(start_gateway, faults):
    gateway = start_gateway(*[{"fault": fault, "pace": 0.005} for fault in faults], {"pace": 0.005})
    assert whole_streams(gateway, 200) >= 194
    *sick, sound = views(gateway)
    assert ([view.state for view in sick], sound.state) == (["failing"] * len(faults), "up")
    assert all(view.error for view in sick)
    assert all(len(engine.requests) < 15 for engine in gateway.engines[:-1])
    for engine in gateway.engines:
        engine.fault = None
    wait_until(lambda: gateway.chat().ok and set(states(gateway)) == {"up"}, timeout=90, interval=0.1)


def test_engine_that_served_well_and_then_breaks_off_loses_only_the_streams_in_hand(start_gateway):
    gateway = start_gateway({"pace": 0.005}, {"pace": 0.005})
    wait_until(lambda: whole_streams(gateway, 8) and all(v.prompt_tokens_per_second for v in views(gateway)))
    gateway.engine.fault = "cut"
    assert whole_streams(gateway, 200) >= 194
    assert states(gateway) == ["failing", "up"]


def test_engines_that_hang_before_or_after_a_token_are_left_long_before_their_time_limit(start_gateway):
    hanging = [{"fault": "silent", "fault_after": after, "slots": 3} for after in (0, 1)]
    gateway = start_gateway(*hanging, {"slots": 1, "pace": 0.1})
    with ThreadPoolExecutor(7) as pool:
        assert all(pool.map(lambda _: gateway.chat().ok, range(7)))  # the client gives up after 120 s
    assert states(gateway) == ["failing", "failing", "up"]
    assert "wrote nothing" in views(gateway)[0].error


def test_request_that_every_engine_fails_takes_none_out(start_gateway):
    def reply(seen):
        if "poison" in seen.prompt:
            raise Refused(500, "cannot handle that")
        return HELLO

    gateway = start_gateway({"reply": reply}, {"reply": reply})
    assert [gateway.chat("poison").status_code for _ in range(8)] == [502] * 8
    assert states(gateway) == ["up", "up"]


def test_only_engine_is_shown_as_failing_and_serves_at_once_when_mended(start_gateway):
    gateway = start_gateway({"fault": "500"})
    assert [gateway.chat().status_code for _ in range(5)] == [502] * 5
    assert (states(gateway), gateway.get("/readyz").ok) == (["failing"], True)
    gateway.engine.fault = None
    assert (gateway.chat().ok, states(gateway)) == (True, ["up"])


def test_request_is_served_as_soon_as_readyz_passes(start_gateway):
    seldom = {"llm_server.scheduler.heartbeat.BEAT_SECONDS": 5}
    with ScriptedEngine() as engine:
        engine.stop()
        gateway = start_gateway(engine, ready=False, constants=seldom)
        wait_until(lambda: views(gateway)[0].error)
        web = gateway.webs[0]
        web.stop()
        web.start()  # its first beat finds the engine down, and its second is far off
        engine.start()
        wait_until(lambda: gateway.get("/readyz").ok)
        assert gateway.chat().ok


def test_lone_user_goes_to_the_fast_engine(start_gateway):
    gateway = start_gateway({"pace": 0.2}, {"pace": 0.01})
    slow, _ = gateway.engines
    wait_until(lambda: gateway.chat().ok and all(v.completion_tokens_per_second for v in views(gateway)))
    slow.requests.clear()
    assert all(gateway.chat(f"Question {number}").ok for number in range(10))
    assert slow.requests == []


def test_nothing_waits_on_a_frozen_engine_once_it_is_found_down(start_gateway):
    gateway = start_gateway({}, {})
    frozen, sound = gateway.engines
    history = [{"role": role, "content": "Some words. " * 30} for role in ("user", "assistant") * 30][:-1]
    frozen.fault = "frozen"
    with ThreadPoolExecutor(4) as pool:  # these are counted there, or run there, before anybody knows
        replies = pool.map(lambda messages: gateway.chat(messages), [history, "Hi", "Hi", "Hi"])
        assert all(reply.ok and reply.elapsed.total_seconds() < 100 for reply in replies)
    wait_until(lambda: states(gateway) == ["down", "up"])
    frozen.paths.clear()
    sound.paths.clear()
    assert gateway.chat(history).ok
    assert "/tokenize" in sound.paths and not {"/tokenize", "/apply-template"} & set(frozen.paths)


def test_engine_that_answers_nothing_else_while_it_generates_stays_ready(start_gateway):
    gateway = start_gateway({"kind": "openai"})
    engine = gateway.engine
    engine.fault, checks = "frozen", len(engine.paths)

    def a_check_has_timed_out():
        assert gateway.get("/readyz").ok
        return len(engine.paths) >= checks + 2

    wait_until(a_check_has_timed_out, interval=0.2)


def test_waiting_request_follows_its_model_to_the_backends_of_a_reload(start_gateway):
    gateway = start_gateway({"slots": 1})
    old = gateway.engine
    old.hold()
    with ScriptedEngine() as new, ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda _: gateway.chat(), range(2))
        wait_until(lambda: old.running and gateway.waiting())
        gateway.reload(models={"chat": {"backends": [{"url": new.url}]}})
        wait_until(lambda: new.completed)
        old.release()
    assert all(reply.ok for reply in replies)
    gateway.wait_idle()
