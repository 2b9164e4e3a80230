"""Nobody waits behind a long reply, and a reply outlives its engine and its worker."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_server.scheduler.backends import set_drained
from llm_server.usage.aggregation import aggregate
from llm_server.usage.recent import recent_requests
from tests.support.gateway import sse_data, streamed_text
from tests.support.parts import wait_until
from tests.support.scripted import Reply

LONG = "Go" + "".join(f" word{number}" for number in range(300))
HI = [{"role": "user", "content": "Hi"}]


def slow(**options):
    return {
        "slots": 1,
        "pace": 0.02,
        "reply": lambda seen: "Ok" if "short" in seen.prompt else LONG,
    } | options


def content(reply):
    return reply.json()["choices"][0]["message"]["content"]


def written(engine, tokens=10):
    return engine.running and engine.requests[-1].written >= tokens


def beside_a_light_user(gateway, long):
    """The result of `long`, which must still be under way when another account has had its answer."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(long)
        wait_until(lambda: written(gateway.engine, 1) or result.done())
        assert content(gateway.chat("short", key=gateway.new_key())) == "Ok"
        assert not result.done()
    return result.result()


def record_of(gateway, reply):
    aggregate(gateway.store)
    (entry,) = [
        each for each in recent_requests(gateway.store) if each.request == reply.headers["x-request-id"]
    ]
    return entry


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
def test_paused_stream_is_one_unbroken_reply_that_is_charged_once(start_gateway, kind):
    engine = slow(kind=kind)
    engine["reply"] = lambda seen: "Ok" if "short" in seen.prompt else Reply(LONG[:1700], "Hm" + LONG[1700:])
    gateway = start_gateway(engine, tiers={"default": {"tokens_per_day": 10**6}})
    gateway.reload(models={"chat": {"backends": [{"url": gateway.engine.url, "slots": 1}]}})
    wait_until(lambda: gateway.get("/stats").json()["models"][0]["slots"] == 1)
    reply = gateway.chat(stream=True, stream_options={"include_usage": True})
    *chunks, done = beside_a_light_user(gateway, lambda: list(sse_data(reply)))
    thought = "".join(each["delta"].get("reasoning_content", "") for c in chunks for each in c["choices"])
    assert (thought, streamed_text(chunks), done) == ("Hm" + LONG[1700:], LONG[:1700], "[DONE]")
    assert len({chunk["id"] for chunk in chunks}) == 1
    usage, entry = chunks[-1]["usage"], record_of(gateway, reply)
    assert usage["prompt_tokens"] == len(gateway.engine.requests[0].tokens) == entry.prompt_tokens
    assert entry.pauses == 1
    assert (
        int(gateway.store.redis.hget(gateway.store.names.limits + "tester", "used")) == usage["total_tokens"]
    )
    gateway.wait_idle()


def test_whole_shared_and_cached_replies_are_whole_after_a_pause(start_gateway):
    gateway = start_gateway(slow())

    def both():
        with ThreadPoolExecutor(1) as pool:
            whole = pool.submit(gateway.chat, temperature=0)
            wait_until(lambda: len(gateway.engine.requests) == 3)  # it has been paused, and has gone on
            late = gateway.chat(temperature=0, stream=True)
            return late.headers["x-cache"], streamed_text(sse_data(late)), content(whole.result())

    assert beside_a_light_user(gateway, both) == ("shared", LONG, LONG)
    again = gateway.chat(temperature=0)
    assert (again.headers["x-cache"], content(again)) == ("hit", LONG)


def test_messages_and_background_responses_are_paused_too(start_gateway):
    gateway = start_gateway(slow())
    body = {"model": "chat", "max_tokens": 250, "messages": HI}
    message = beside_a_light_user(gateway, lambda: gateway.post("/v1/messages", body).json())
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", 250)
    assert message["content"][0]["text"] == LONG[: LONG.index(" word249")]

    def in_background():
        id = gateway.post("/v1/responses", {"model": "chat", "input": "Hi", "background": True}).json()["id"]
        wait_until(lambda: gateway.get(f"/v1/responses/{id}").json()["status"] == "completed", 60, 0.2)
        return gateway.get(f"/v1/responses/{id}").json()["output"][0]["content"][0]["text"]

    assert beside_a_light_user(gateway, in_background) == LONG


def test_many_prompts_spread_over_idle_slots_take_turns_and_have_the_time_limit_each(start_gateway):
    engine = slow(slots=2, reply=lambda seen: "Ok" if "short" in seen.prompt else f"*{seen.prompt[:3]} b")
    gateway = start_gateway(engine, limits={"max_generation_seconds": 3})
    prompts = [f"{number:03}" for number in range(200)]
    body = {"model": "chat", "prompt": prompts}
    reply = beside_a_light_user(gateway, lambda: gateway.post("/v1/completions", body)).json()
    assert [choice["text"] for choice in reply["choices"]] == [f"*{prompt} b" for prompt in prompts]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (200, 600)
    assert gateway.engine.peak == 2
    gateway.wait_idle()


def test_batch_line_that_cannot_be_continued_starts_again(start_gateway):
    gateway = start_gateway(slow(kind="openai"))
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    line["body"] = {"model": "chat", "messages": HI, "temperature": 0}

    def batch():
        with gateway.client() as client:
            file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
            id = client.batches.create(
                input_file_id=file.id, endpoint=line["url"], completion_window="24h"
            ).id
            output = wait_until(lambda: client.batches.retrieve(id).output_file_id, 60, 0.2)
            return json.loads(client.files.content(output).text)["response"]["body"]

    assert beside_a_light_user(gateway, batch)["choices"][0]["message"]["content"] == LONG
    assert [len(seen.body["messages"]) for seen in gateway.engine.requests] == [1, 1, 1]


@pytest.mark.parametrize(("options", "limits"), [({"prefills": False}, {}), ({}, {"pausing": False})])
def test_reply_runs_to_its_end_on_an_engine_with_no_prefill_or_with_pausing_off(
    start_gateway, options, limits
):
    gateway = start_gateway(slow(**options), limits=limits)
    stream = gateway.chat(stream=True, max_tokens=200)
    assert content(gateway.chat("short", key=gateway.new_key())) == "Ok"
    assert [seen.written for seen in gateway.engine.requests] == [200, 1]
    assert LONG.startswith(streamed_text(sse_data(stream)))


@pytest.mark.parametrize("sentences", [10, 200])
def test_paused_slot_is_restored_from_a_snapshot_which_is_then_dropped(start_gateway, tmp_path, sentences):
    gateway = start_gateway(slow(state_dir=tmp_path / "states"))
    (tmp_path / "states").mkdir()
    assert content(beside_a_light_user(gateway, lambda: gateway.chat("Read this. " * sentences))) == LONG
    resumed = gateway.engine.requests[-1]
    (saved, _, file), (restored, _, same_file) = gateway.engine.actions[:2]
    assert (saved, restored, file) == ("save", "restore", same_file)
    assert len(resumed.tokens) - resumed.cached <= 2
    wait_until(lambda: not (tmp_path / "states" / file).exists())


@pytest.mark.parametrize("how", ["killed", "drained"])
def test_streams_go_on_elsewhere_when_their_engine_is_killed_or_drained(start_gateway, how):
    gateway = start_gateway(slow(slots=4), slow(slots=4))
    first, second = gateway.engines
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda _: streamed_text(sse_data(gateway.chat(stream=True))), range(6))
        wait_until(lambda: first.running + second.running == 6 and written(first) and written(second))
        if how == "killed":
            first.stop()
        else:
            set_drained(gateway.store, next(iter(gateway.config.backends)), True)
    assert list(texts) == [LONG] * 6
    assert (first.completed, second.completed) == (0, 6)
    gateway.wait_idle()


def test_stream_goes_on_when_its_only_engine_is_back(start_gateway):
    gateway = start_gateway(slow(), server={"stream_comment_seconds": 0.2})
    with gateway.chat(stream=True) as stream:
        lines = stream.iter_lines(chunk_size=None)
        wait_until(lambda: written(gateway.engine))
        gateway.engine.stop()
        seen = list(iter(lambda: next(lines), b": running"))
        wait_until(lambda: not gateway.get("/readyz").ok)
        gateway.engine.start()
        seen += lines
    assert streamed_text([json.loads(line[5:]) for line in seen if line.startswith(b"data: {")]) == LONG


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_stream_goes_on_when_its_worker_is_killed_or_drained(start_gateway, how):
    gateway = start_gateway(slow(), server={"drain_seconds": 0.1})
    stream = gateway.chat(stream=True)
    wait_until(lambda: written(gateway.engine))
    getattr(gateway.workers[0], how)()
    gateway.workers[0].start()
    assert streamed_text(sse_data(stream)) == LONG
    assert gateway.engine.requests[-1].written < 300
    gateway.wait_idle()
