import re
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from llm_server.usage.daily import charged_today
from tests.support.gateway import Gateway, sse_data
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine

HI = [{"role": "user", "content": "Hi"}]
TIERS = {
    "requests": {"requests_per_minute": 3},
    "tokens": {"tokens_per_minute": 1000},
    "agent": {"tokens_per_minute": 40_000},
    "daily": {"tokens_per_day": 300},
    "single": {"max_running": 1},
    "waiting": {"max_running": 1, "max_waiting": 1},
    "short": {"max_output_tokens": 2},
    "public": {"requests_per_minute": 1},
}


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory, redis_url):
    with ScriptedEngine(slots=4, context=65_536) as engine:
        settings = {
            "tiers": TIERS,
            "auth": {"anonymous_tier": "public", "trusted_proxies": ["127.0.0.1", "10.0.0.0/8"]},
            "models": {"other": {"aliases": ["second"], "backends": [{"url": engine.url}]}},
            "server": {"stream_grace_seconds": 0.05, "stream_comment_seconds": 0.1},
        }
        with Gateway(tmp_path_factory.mktemp("limits"), redis_url, [engine], webs=2, **settings) as gateway:
            yield gateway


def seconds(duration):
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m|h)", duration))


def assert_limited(reply, limit):
    assert reply.status_code == 429
    assert limit in reply.json()["error"]["message"]
    assert int(reply.headers["retry-after"]) >= 1


def test_request_limit_holds_across_web_processes_and_keys_of_one_account(gateway):
    keys = [gateway.new_key("two-keys", tier="requests") for _ in range(2)]
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda n: gateway.chat(key=keys[n % 2], web=n // 5), range(10)))
    passed = [reply for reply in replies if reply.ok]
    assert sorted(reply.headers["x-ratelimit-remaining-requests"] for reply in passed) == ["0", "1", "2"]
    refused = next(reply for reply in replies if not reply.ok)
    assert_limited(refused, "requests_per_minute")
    assert refused.headers["x-ratelimit-limit-requests"] == "3"
    assert 10 < seconds(refused.headers["x-ratelimit-reset-requests"]) <= 20


def test_ten_requests_for_half_the_token_limit_admit_at_most_two(gateway):
    key = gateway.new_key(tier="tokens")
    gateway.engine.hold()
    with ThreadPoolExecutor(10) as pool:
        futures = [pool.submit(gateway.chat, key=key, web=n % 2, max_tokens=470) for n in range(10)]
        wait_until(lambda: sum(future.done() for future in futures) == 8)
        gateway.engine.release()
    replies = [future.result() for future in futures]
    assert sum(reply.ok for reply in replies) == 2
    assert_limited(next(reply for reply in replies if not reply.ok), "tokens_per_minute")
    # They were settled at what they used, so there is room again.
    assert gateway.chat(key=key, max_tokens=900).ok


def test_request_that_can_never_fit_the_limit_is_not_retried(gateway):
    reply = gateway.chat("word " * 1200, key=gateway.new_key(tier="tokens"), max_tokens=1)
    assert_limited(reply, "tokens_per_minute")
    assert reply.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("tier", ["agent", "tokens", "daily"])
def test_large_max_tokens_is_no_reason_to_refuse_a_small_request(gateway, tier):
    key = gateway.new_key(tier=tier)
    body = {"model": "chat", "max_tokens": 32_000, "messages": HI, "stream": True}
    gateway.engine.hold()
    replies = [gateway.post("/v1/messages", body, key=key, stream=True) for _ in range(2)]
    gateway.engine.release()
    assert [reply.status_code for reply in replies] == [200, 200]
    assert all(list(sse_data(reply))[-1]["type"] == "message_stop" for reply in replies)


def test_abandoned_request_of_many_prompts_is_charged_for_those_that_ran(gateway):
    key, prompt = gateway.new_key("many-prompts"), "word " * 100
    gateway.engine.hold(after=2)
    body = {"model": "chat", "prompt": [prompt] * 500, "max_tokens": 50, "stream": True}
    with gateway.post("/v1/completions", body, key=key, stream=True) as reply:
        next(sse_data(reply))
    gateway.wait_idle()
    read = gateway.engine.count(prompt)
    ran = len(gateway.engine.requests)
    assert 1 <= ran <= gateway.engine.slots
    assert ran * read / 2 < charged_today(gateway.store, "many-prompts") < gateway.engine.slots * read * 2


def test_daily_limit_counts_real_usage_and_hits_cost_none_of_it(gateway):
    key, used = gateway.new_key(tier="daily"), 0
    while (reply := gateway.chat(f"Question {used}", key=key, max_tokens=50, temperature=0)).ok:
        used += reply.json()["usage"]["total_tokens"]
    assert_limited(reply, "tokens_per_day")
    assert 200 < used <= 300
    assert gateway.chat("Question 0", key=key, max_tokens=50, temperature=0).headers["x-cache"] == "hit"


def test_request_with_no_token_limit_fits_a_small_tier(gateway):
    assert gateway.chat(key=gateway.new_key(tier="daily")).ok


def test_failed_request_gives_its_reservation_back(gateway):
    key = gateway.new_key(tier="daily")
    gateway.engine.faults = ["500"]
    assert gateway.chat(key=key, max_tokens=250).status_code == 502
    assert gateway.chat(key=key, max_tokens=270).ok


def test_max_running_makes_further_requests_wait(gateway):
    key, gateway.engine.pace = gateway.new_key(tier="single"), 0.005
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda n: gateway.chat(key=key, web=n % 2).ok, range(6)))
    assert gateway.engine.peak == 1


def test_max_waiting_refuses_and_a_waiting_stream_hears_its_place(gateway):
    key = gateway.new_key(tier="waiting")
    gateway.engine.hold()
    running, waiting = (gateway.chat(key=key, stream=True) for _ in range(2))
    assert_limited(gateway.chat(key=key), "max_waiting")
    wait = float(waiting.headers["x-queue-estimated-wait"])
    assert wait > 0
    assert seconds(waiting.headers["x-ratelimit-reset-requests"]) == pytest.approx(wait)
    lines = waiting.iter_lines(chunk_size=None)
    assert re.fullmatch(rb": queue position=0 estimated_wait_sec=[\d.]+", next(lines))
    gateway.engine.release()
    assert list(sse_data(running))[-1] == "[DONE]"
    assert b"data: [DONE]" in list(lines)


def test_tier_ceiling_lowers_max_tokens(gateway):
    reply = gateway.chat(key=gateway.new_key(tier="short"), max_tokens=100).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (2, "length")


def test_account_sees_and_uses_only_its_models(gateway):
    with gateway.client(gateway.new_key(models=["other"])) as client:
        assert {model.id for model in client.models.list()} == {"other", "second"}
        assert client.chat.completions.create(model="second", messages=HI).model == "other"
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="chat", messages=HI)


def test_two_models_on_one_engine_share_its_slots(gateway):
    gateway.engine.pace = 0.01
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda n: gateway.chat(model=["chat", "other"][n % 2]).ok, range(12)))
    assert gateway.engine.peak <= 4


def test_expired_key_and_withdrawn_tier_are_named(gateway):
    expired = gateway.chat(key=gateway.new_key(expires=int(time.time()) - 1))
    assert (expired.status_code, expired.json()["error"]["message"]) == (401, "The API key has expired.")
    assert gateway.chat(key=gateway.new_key(expires=int(time.time()) + 600)).ok
    assert gateway.chat(key=gateway.new_key(tier="gone")).json()["error"]["code"] == "unknown_tier"


def test_revoking_ends_the_keys_requests_at_once_and_spares_its_sibling(gateway):
    key, sibling = (gateway.new_key("revoked", tier="single") for _ in range(2))
    gateway.engine.hold()
    streams = [gateway.chat(key=each, stream=True) for each in (key, key, sibling)]
    gateway.accounts.revoke(key)
    assert [list(sse_data(each))[-1]["error"]["code"] for each in streams[:2]] == ["invalid_api_key"] * 2
    assert [gateway.chat(key=key, web=web).status_code for web in (0, 1)] == [401, 401]
    gateway.engine.release()
    assert list(sse_data(streams[2]))[-1] == "[DONE]"


def test_callers_without_a_key_are_limited_by_address(gateway):
    def status(forwarded, key=""):
        return gateway.chat(key=key, headers={"x-forwarded-for": forwarded}).status_code

    assert [status("192.0.2.1"), status("192.0.2.1"), status("192.0.2.2", "none")] == [200, 429, 200]
    assert status("198.51.100.9, 192.0.2.1, 10.1.1.1") == 429  # what the client wrote itself does not count
    assert [status("2001:db8::1"), status("2001:db8::2"), status("2001:db8:0:1::1")] == [200, 429, 200]
    assert status("192.0.2.3", "sk-mistyped") == 401


def test_callers_without_a_key_get_no_response_cache(gateway):
    reply = gateway.chat(key="", headers={"x-forwarded-for": "192.0.2.50"}, temperature=0)
    assert reply.headers["x-cache"] == "bypass"


def test_limits_on_waiting_and_generating_time(start_gateway):
    gateway = start_gateway({"slots": 1}, limits={"max_wait_seconds": 0.2, "max_generation_seconds": 3})
    gateway.engine.hold()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(gateway.chat)
        wait_until(lambda: gateway.engine.running)
        waited = gateway.chat()
    for reply, status, limit in [
        (waited, 503, "max_wait_seconds"),
        (running.result(), 504, "max_generation_seconds"),
    ]:
        assert reply.status_code == status
        assert limit in reply.json()["error"]["message"]
    wait_until(lambda: gateway.engine.cancelled == 1)
    gateway.wait_idle()
