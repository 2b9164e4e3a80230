"""What clients see when they leave, and when engines fail."""

from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import openai
import pytest
import requests

from tests.support.gateway import sse_data, streamed_text
from tests.support.parts import wait_until

HELLO = "Hello from the scripted engine."
HI = [{"role": "user", "content": "Hi"}]


def content(reply):
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_first", [0, 2])
def test_client_that_leaves_frees_its_slot(gateway, stream, tokens_first):
    gateway.engine.hold(after=tokens_first)
    with gateway.raw_chat(stream=stream):
        wait_until(lambda: gateway.engine.running)
    wait_until(lambda: gateway.engine.cancelled == 1)
    gateway.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_while_waiting_never_starts(gateway, stream):
    gateway.engine.hold()
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(gateway.chat) for _ in range(2)]
        wait_until(lambda: gateway.engine.running == 2)
        with gateway.raw_chat(stream=stream):
            wait_until(gateway.waiting)
        wait_until(lambda: not gateway.waiting())
        gateway.engine.release()
    assert all(future.result().ok for future in running)
    assert len(gateway.engine.requests) == 2


def test_real_engine_stops_when_its_client_leaves(real_gateway):
    def busy():
        return any(slot["is_processing"] for slot in requests.get(f"{real_gateway.engine.url}/slots").json())

    with real_gateway.raw_chat(max_tokens=1900, ignore_eos=True):
        wait_until(busy)
    wait_until(lambda: not busy(), timeout=10)
    real_gateway.wait_idle()


def test_client_that_never_reads_holds_no_slot_and_is_dropped(start_gateway):
    engine = {"slots": 1, "reply": lambda _: repeat("x" * 20_000, 1000)}
    gateway = start_gateway(engine, limits={"client_timeout_seconds": 1})
    with gateway.raw_chat(stream=True):
        wait_until(lambda: gateway.engine.requests and not gateway.engine.running)
        assert gateway.chat(max_tokens=1).ok
        wait_until(lambda: gateway.logs().count("/v1/chat/completions") == 2)
    gateway.wait_idle()
    assert "Traceback" not in gateway.logs()


def test_engines_never_get_more_than_their_slots_from_several_workers(start_gateway):
    gateway = start_gateway({"slots": 2, "pace": 0.002}, {"slots": 3, "pace": 0.002}, webs=2, workers=2)
    with ThreadPoolExecutor(20) as pool:
        assert all(pool.map(lambda n: gateway.chat(web=n % 2, n=1 + n % 2).ok, range(80)))
    assert [engine.peak for engine in gateway.engines] == [2, 3]


@pytest.mark.parametrize("fault", ["cut", "ended", "error", "garbage"])
def test_stream_that_keeps_breaking_raises_in_the_sdk(gateway, client, fault):
    gateway.engine.fault, gateway.engine.fault_after = fault, 2
    gateway.engine.hold(after=1)
    chunks = []
    with client.chat.completions.create(model="chat", messages=HI, stream=True) as stream:
        gateway.engine.release()
        with pytest.raises(openai.APIError, match="engine"):
            for chunk in stream:
                chunks.append(chunk)
    assert chunks
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)


def test_engine_that_is_down_loading_or_silent_gives_a_clear_error_and_comes_back(start_gateway):
    gateway = start_gateway()
    engine = gateway.engine
    gateway.reload(models={"chat": {"backends": [{"url": engine.url, "silence_seconds": 1}]}})
    wait_until(lambda: gateway.logs().count("Reloaded") >= 2)
    engine.stop()
    assert gateway.chat(stream=True).json()["error"]["type"] == "server_error"
    engine.fault = "loading"
    engine.start()
    refused = gateway.chat()
    assert (refused.status_code, gateway.get("/readyz").status_code) == (503, 503)
    assert str(engine.port) not in refused.text
    assert gateway.get("/healthz").ok
    engine.fault = "silent"
    gateway.wait_ready()
    assert gateway.chat().status_code == 504
    engine.fault = None
    gateway.wait_ready()
    assert content(gateway.chat()) == HELLO


def test_request_moves_to_another_backend_before_and_after_its_client_has_a_token(start_gateway):
    faults = []  # shared, so that whichever engine is asked first fails
    gateway = start_gateway(*[{"slots": 1, "faults": faults, "fault_after": 5, "pace": 0.01}] * 2)
    first, second = gateway.engines

    def ask(fault, **fields):
        gateway.wait_ready()
        faults.append(fault)
        for engine in gateway.engines:
            engine.requests.clear()
        return gateway.chat(**fields)

    assert streamed_text(sse_data(ask("500", stream=True))) == HELLO
    assert len(first.requests) == len(second.requests) == 1
    for temperature in (0, 1):
        assert content(ask("cut", temperature=temperature)) == HELLO
        assert len(first.requests) == len(second.requests) == 1
    assert streamed_text(sse_data(ask("cut", stream=True))) == HELLO
    assert len(first.requests) == len(second.requests) == 1
    constrained = {"guided_regex": "[A-Za-z .]+"}  # which cannot be continued
    assert "error" in list(sse_data(ask("cut", stream=True, **constrained)))[-1]
    assert len(first.requests) + len(second.requests) == 1

    first.stop()
    assert all(gateway.chat(key=gateway.new_key()).ok for _ in range(3))
    first.requests.clear()
    first.start()
    wait_until(lambda: gateway.chat(key=gateway.new_key()).ok and first.requests)


def test_waiting_requests_fail_clearly_when_no_engine_comes_back(start_gateway):
    gateway = start_gateway({"slots": 1})
    gateway.engine.hold()
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda _: gateway.chat(), range(3))
        wait_until(lambda: gateway.waiting() == 2)
        gateway.engine.stop()
    assert all(reply.status_code in (502, 503) for reply in replies)
    gateway.wait_idle()


def test_request_that_needs_more_goes_to_the_backend_that_has_it(start_gateway):
    gateway = start_gateway({"slots": 4}, {"slots": 1, "vision": True})
    image = [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}],
        }
    ]
    assert all(gateway.chat(image).ok for _ in range(3))
    assert [len(engine.requests) for engine in gateway.engines] == [0, 3]


def test_engine_that_cannot_count_gets_a_shorter_prompt_after_its_overflow(start_gateway):
    gateway = start_gateway({"kind": "openai", "context": 4096})
    # The scripted engine spends a token on each of these letters and spaces, far more than is planned for.
    history = [{"role": role, "content": "a  " * 20} for _ in range(60) for role in ("user", "assistant")]
    reply = gateway.chat([*history, *HI], max_tokens=10)
    assert reply.ok
    assert int(reply.headers["x-trimmed-messages"]) > 0
    assert gateway.engine.paths.count("/v1/chat/completions") > 1


def test_client_that_sent_a_stray_line_break_is_still_seen_to_leave(gateway):
    gateway.engine.hold()
    with gateway.raw_chat() as client:
        wait_until(lambda: gateway.engine.running)
        client.sendall(b"\r\n")
    wait_until(lambda: gateway.engine.cancelled == 1)


def test_reply_larger_than_redis_will_publish_arrives_whole(start_gateway):
    gateway = start_gateway({"reply": ["x" * 1_000_000] * 40})
    assert len(content(gateway.chat())) == 40_000_000
    assert "lost the subscription" not in gateway.logs()


def test_job_of_another_version_gets_an_error_and_costs_no_slot(start_gateway):
    gateway = start_gateway({"slots": 1})
    redis, names = gateway.store.redis, gateway.store.names
    gateway.engine.hold()
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda _: gateway.chat(), range(2))
        (job,) = wait_until(lambda: redis.zrange(names.waiting, 0, -1))
        redis.hset(names.job + job.decode(), "data", '["workers.jobs.generate", null, [{"version": 2}], {}]')
        gateway.engine.release()
    assert [reply.json()["error"]["code"] for reply in replies if not reply.ok] == ["version_mismatch"]
    assert gateway.chat().ok


def test_job_that_outlasts_a_workers_drain_starts_again_on_another(start_gateway):
    gateway = start_gateway(server={"drain_seconds": 0.1})
    gateway.engine.hold(after=2)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(gateway.chat)
        wait_until(lambda: gateway.engine.running)
        gateway.workers[0].stop()
        gateway.engine.release()
        gateway.workers[0].start()
    assert content(reply.result()) == HELLO


def test_request_ends_when_redis_loses_everything(start_gateway):
    gateway = start_gateway()
    redis = gateway.store.redis
    gateway.engine.hold()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(gateway.chat)
        wait_until(lambda: gateway.engine.running)
        redis.eval(
            "redis.call('DEL', unpack(redis.call('KEYS', ARGV[1])))",
            0,
            gateway.config.server.redis_prefix + "*",
        )
    assert reply.result().json()["error"]["code"] == "store_unavailable"
    gateway.engine.release()
    key = gateway.new_key()
    wait_until(lambda: gateway.chat(key=key).ok, interval=0.2)
