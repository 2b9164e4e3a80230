import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_server.accounts.purge import purge
from llm_server.cache.replies import cache_size, clear_cache
from tests.support.gateway import sse_data, streamed_text
from tests.support.parts import wait_until
from tests.support.scripted import Reply

WORDS = [f" w{n}" for n in range(8)]


def cache(gateway, text="Hi", **fields):
    with gateway.chat(text, **{"temperature": 0} | fields) as reply:
        assert reply.ok and reply.content
        return reply.headers["x-cache"]


def waiters(gateway):
    redis = gateway.store.redis
    return sum(redis.hlen(key) for key in redis.keys(gateway.store.names.waiters + "*"))


def test_only_repeatable_requests_are_cached(gateway):
    for fields, expected in [
        ({}, ["miss", "hit"]),
        ({"temperature": 1, "seed": 0}, ["miss", "hit"]),
        ({"temperature": 1}, ["bypass", "bypass"]),
        ({"temperature": None, "seed": -1}, ["bypass", "bypass"]),
    ]:
        assert [cache(gateway, **fields) for _ in range(2)] == expected
    assert len(gateway.engine.requests) == 6


@pytest.mark.parametrize(
    "change", [{"top_k": 5}, {"max_tokens": 3}, {"stop": "x"}, {"n": 2}, {"logprobs": True}, {"user": "ann"}]
)
def test_field_that_can_change_the_answer_misses(gateway, change):
    assert [cache(gateway), cache(gateway, **change), cache(gateway, **change)] == ["miss", "miss", "hit"]


def test_field_order_and_spelling_do_not_matter(gateway):
    first = {"model": "chat", "temperature": 0, "logit_bias": {"1": 1, "2": 2}, "max_tokens": 9}
    first["messages"] = [{"role": "user", "content": "Hi"}]
    second = {"messages": [{"content": [{"type": "text", "text": "Hi"}], "role": "user"}], "stop": None}
    second |= {
        "max_completion_tokens": 9,
        "logit_bias": {"2": 2, "1": 1},
        "temperature": 0.0,
        "model": "chat",
    }
    replies = [gateway.post("/v1/chat/completions", body) for body in (first, second)]
    assert [reply.headers["x-cache"] for reply in replies] == ["miss", "hit"]


def test_two_accounts_do_not_see_each_others_replies(gateway):
    assert [cache(gateway), cache(gateway, key=gateway.new_key())] == ["miss", "miss"]


@pytest.mark.parametrize("streams_first", [True, False])
def test_replay_has_the_same_reasoning_calls_usage_and_finish_under_a_new_id(start_gateway, streams_first):
    reply = Reply("Adding.", reasoning="Let me think", tool_calls=[("add", '{"a": 1}'), ("add", '{"a": 2}')])
    gateway = start_gateway({"has_tools": True, "reply": reply})
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    asked = {
        "model": "chat",
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0,
        "tools": tools,
    }

    def ask(client, streams):
        if not streams:
            return client.chat.completions.create(**asked)
        with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    def substance(completion):
        (choice,) = completion.choices
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        return (
            choice.message.content,
            choice.message.reasoning_content,
            calls,
            choice.finish_reason,
            completion.usage,
        )

    with gateway.client() as client:
        first, second = ask(client, streams_first), ask(client, not streams_first)
    assert substance(first) == substance(second)
    assert substance(first)[:2] == ("Adding.", "Let me think")
    assert first.id != second.id
    assert len(gateway.engine.requests) == 1


def test_no_cache_refreshes_the_entry_and_no_store_leaves_none(gateway):
    assert cache(gateway, headers={"Cache-Control": "no-store"}) == "bypass"
    assert cache(gateway) == "miss"
    gateway.engine.reply = "Newer."
    assert cache(gateway, headers={"Cache-Control": "max-age=0, No-Cache"}) == "bypass"
    gateway.engine.reply = "Newest."
    assert gateway.chat(temperature=0).json()["choices"][0]["message"]["content"] == "Newer."


@pytest.mark.parametrize("fault", ["500", "cut", "ended"])
def test_errors_and_cut_off_replies_are_not_stored(gateway, fault):
    gateway.engine.fault = fault
    assert gateway.chat(temperature=0).status_code == 502
    gateway.engine.fault = None
    gateway.wait_ready()
    assert cache(gateway) == "miss"


def test_clearing_and_purging_forget_replies(gateway):
    purged = gateway.new_key("purged")
    assert [cache(gateway), cache(gateway, key=purged)] == ["miss", "miss"]
    purge(gateway.store, gateway.config, "purged")
    assert gateway.chat(key=purged).status_code == 401
    assert [cache(gateway), cache(gateway, key=gateway.new_key("purged"))] == ["hit", "miss"]
    assert clear_cache(gateway.store) >= 2
    assert cache_size(gateway.store) == (0, 0)
    assert cache(gateway) == "miss"


def test_least_recently_used_goes_when_entries_or_bytes_are_full(start_gateway):
    gateway = start_gateway(cache={"max_entries": 2, "max_bytes": 1000})
    assert [cache(gateway, text) for text in "abacab"] == ["miss", "miss", "hit", "miss", "hit", "miss"]
    gateway.engine.reply = "long " * 180
    assert [cache(gateway, text) for text in "dd"] == ["miss", "hit"]
    assert cache_size(gateway.store)[0] == 1
    gateway.engine.reply = "long " * 300
    assert [cache(gateway, text) for text in "eed"] == ["miss", "miss", "hit"]


def test_settings_for_policy_scope_streams_and_expiry(start_gateway):
    gateway = start_gateway(
        cache={"policy": "always", "scope": "global", "stream_cache": False, "ttl_seconds": 3}
    )
    assert cache(gateway, temperature=1) == "miss"
    assert cache(gateway, temperature=1, key=gateway.new_key(), user="ann") == "hit"
    assert cache(gateway, temperature=1, stream=True) == "bypass"
    wait_until(lambda: cache_size(gateway.store) == (0, 0))
    assert cache(gateway, temperature=1) == "miss"
    gateway.reload(cache={"policy": "off"})
    wait_until(lambda: cache(gateway) == "bypass")


def test_new_weights_or_system_prompt_miss(start_gateway):
    gateway = start_gateway()
    assert [cache(gateway), cache(gateway)] == ["miss", "hit"]
    gateway.engine.weights = "two"
    wait_until(lambda: cache(gateway) == "miss", interval=0.1)
    assert cache(gateway) == "hit"
    gateway.reload(models={"chat": {"system_prompt": "Be brief."}})
    wait_until(lambda: cache(gateway) == "miss", interval=0.1)
    assert "Be brief." in gateway.engine.requests[-1].prompt


def test_normalised_messages_reach_the_engine_and_the_key_alike(start_gateway):
    gateway = start_gateway(cache={"drop_adjacent_duplicates": True, "drop_assistant_history": True})

    def talk(*turns):
        return [{"role": role, "content": text} for role, text in turns]

    first = talk(("user", "one"), ("user", "one"), ("assistant", "alpha"), ("user", "two"))
    second = talk(("user", "one"), ("assistant", "beta"), ("user", "two"))
    assert [cache(gateway, first), cache(gateway, second)] == ["miss", "hit"]
    prompt = gateway.engine.requests[0].prompt
    assert (prompt.count("one"), "alpha" in prompt) == (1, False)


def test_hundred_at_once_on_two_web_processes_make_one_engine_call(start_gateway):
    gateway = start_gateway({"reply": WORDS}, webs=2, workers=2)
    gateway.engine.hold(after=3)

    def ask(number):
        reply = gateway.chat(temperature=0, web=number % 2, stream=number % 4 < 2)
        text = (
            streamed_text(sse_data(reply))
            if number % 4 < 2
            else reply.json()["choices"][0]["message"]["content"]
        )
        return reply.headers["x-cache"], text

    with ThreadPoolExecutor(100) as pool:
        replies = pool.map(ask, range(100))
        wait_until(lambda: waiters(gateway) == 100)
        gateway.engine.release()
    assert sorted(replies) == [("miss", "".join(WORDS))] + [("shared", "".join(WORDS))] * 99
    assert len(gateway.engine.requests) == 1
    gateway.wait_idle()


def test_follower_streams_live_from_the_first_token_and_survives_the_leader(gateway):
    gateway.engine.reply = WORDS
    gateway.engine.hold(after=3)
    leader = gateway.chat(temperature=0, stream=True)
    follower, events = sse_data(gateway.chat(temperature=0, stream=True)), []
    while streamed_text(events) != "".join(WORDS[:3]):
        events.append(next(follower))
    leader.close()
    wait_until(lambda: waiters(gateway) == 1)
    gateway.engine.release()
    assert streamed_text([*events, *follower]) == "".join(WORDS)
    assert (gateway.engine.cancelled, cache(gateway)) == (0, "hit")


def test_shared_job_is_cancelled_when_the_last_waiter_leaves(gateway):
    gateway.engine.hold(after=1)
    for reply in [gateway.chat(temperature=0, stream=True) for _ in range(3)]:
        reply.close()
    wait_until(lambda: gateway.engine.cancelled == 1)
    gateway.engine.release()
    assert cache(gateway) == "miss"


def test_all_waiters_get_the_error(gateway):
    gateway.engine.fault, gateway.engine.fault_after = "cut", 3
    gateway.engine.hold(after=1)
    streams = [gateway.chat(temperature=0, stream=True) for _ in range(2)]
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(gateway.chat, temperature=0)
        wait_until(lambda: waiters(gateway) == 3)
        gateway.engine.release()
    errors = [list(sse_data(each))[-1] for each in streams] + [plain.result().json()]
    assert len({json.dumps(error["error"]) for error in errors}) == 1
    assert plain.result().status_code == 502
