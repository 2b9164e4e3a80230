"""Large requests and replies cross Redis in pieces, arrive whole, and leave nothing behind."""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import redis

from llm_server.cache.documents import DocumentCaches
from llm_server.cache.replies import cache_size, clear_cache
from llm_server.config import MIB, parse_config
from llm_server.records.base import LeaseLost, RecordLease
from llm_server.records.responses import Responses
from llm_server.store.pieces import PIECE_BYTES
from tests.support.gateway import sse_data, streamed_text
from tests.support.parts import redis_server, wait_until
from tests.support.scripted import ScriptedEngine

WORDS = [f" {n:04}" + "x" * 5000 for n in range(300)]  # about six pieces


@pytest.fixture
def roomy_gateway(start_gateway):
    """Starts one on an engine that takes any prompt, and cannot count one."""
    with ScriptedEngine(kind="openai", context=10**8, dimensions=4096) as engine:
        backend = {"url": engine.url, "kind": "openai", "context": engine.context, "slots": 2}
        yield partial(start_gateway, engine, models={"chat": {"backends": [backend]}})


def prompt(size, mark=""):
    return mark + "abcdefg " * (size // 8)


def text_of(reply):
    return reply.json()["choices"][0]["message"]["content"]


def keys(gateway, name):
    return gateway.store.redis.keys(getattr(gateway.store.names, name) + "*")


def logged(gateway):
    return sum(gateway.store.redis.llen(key) for key in keys(gateway, "event_log"))


@pytest.fixture
def own_redis(tmp_path):
    """One whose slow log has every command, those that scripts run too, with the length of each argument."""
    args = ["--slowlog-log-slower-than", "0", "--slowlog-max-len", "1000000"]
    with redis_server(tmp_path, args=args) as server:
        yield server.url


def largest_script_argument(url):
    with redis.Redis.from_url(url, protocol=2) as client:
        client.response_callbacks.clear()
        commands = [entry[3] for entry in client.execute_command("SLOWLOG", "GET", -1)]
    cut = [each for command in commands if command[0].startswith(b"EVAL") for each in command[1:]]
    return max(int(each.rpartition(b"(")[2].split()[0]) for each in cut if each.endswith(b"more bytes)"))


def test_four_large_embedding_requests_pass_in_pieces_and_are_held_once(start_gateway, own_redis):
    gateway = start_gateway({"dimensions": 4096}, redis=own_redis)
    inputs = [f"text {n}" for n in range(256)]

    def embed(texts, **fields):
        return gateway.post("/v1/embeddings", {"input": texts, "encoding_format": "base64"} | fields)

    gateway.engine.hold()
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(embed, [inputs, inputs, inputs[::-1], inputs[1:]])
        wait_until(lambda: sum(map(gateway.store.redis.hlen, keys(gateway, "waiters"))) == 4)
        gateway.engine.release()
    replies = [*replies, embed(inputs, encoding_format="float")]
    assert sorted(reply.headers["x-cache"] for reply in replies) == ["hit", "miss", "miss", "miss", "shared"]
    assert {reply.headers["transfer-encoding"] for reply in replies} == {"chunked"}
    first, twin, backwards, rest, floats = ([each["embedding"] for each in r.json()["data"]] for r in replies)
    assert len(set(first)) == 256
    assert first == twin == backwards[::-1] == [embed(inputs[0]).json()["data"][0]["embedding"], *rest]
    assert floats == [list(struct.unpack("<4096f", base64.b64decode(each))) for each in first]

    gateway.wait_idle()
    results = 3 * sum(map(len, first))
    assert cache_size(gateway.store)[1] == pytest.approx(results, rel=0.02)
    assert (
        sum(gateway.store.redis.memory_usage(key, 0) for key in gateway.store.redis.keys("*")) < 1.3 * results
    )
    assert PIECE_BYTES / 2 < largest_script_argument(own_redis) < 1.2 * PIECE_BYTES
    clear_cache(gateway.store)
    assert keys(gateway, "event_log") == []


def test_long_reply_is_whole_for_late_joiners_and_hits_streamed_or_not(gateway):
    gateway.engine.reply = WORDS
    clear_cache(gateway.store)  # so that no other reply has a log
    gateway.engine.hold(after=200)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(gateway.chat, temperature=0)
        wait_until(lambda: logged(gateway) >= 3)
        late, events = sse_data(gateway.chat(temperature=0, stream=True)), []
        while len(streamed_text(events)) < len("".join(WORDS[:200])):
            events.append(next(late))
        gateway.engine.release()
    hits = [gateway.chat(temperature=0, stream=stream) for stream in (False, True)]
    assert [hit.headers["x-cache"] for hit in hits] == ["hit", "hit"]
    texts = [
        text_of(first.result()),
        streamed_text([*events, *late]),
        text_of(hits[0]),
        streamed_text(sse_data(hits[1])),
    ]
    assert [text == "".join(WORDS) for text in texts] == [True] * 4
    assert len(gateway.engine.requests) == 1


def test_reply_that_starts_again_on_another_backend_repeats_none_of_its_pieces(start_gateway):
    gateway = start_gateway(*[{"reply": WORDS, "fault_after": 200, "prefills": False}] * 2)
    faults = ["cut"]
    for engine in gateway.engines:
        engine.faults = faults
    assert text_of(gateway.chat()) == "".join(WORDS)
    assert [len(engine.requests) for engine in gateway.engines] == [1, 1]
    gateway.wait_idle()


def test_reader_keeps_an_evicted_reply_until_it_ends_or_its_process_dies(start_gateway):
    words = [word * 10 for word in WORDS]  # more than the sockets can buffer
    gateway = start_gateway({"reply": words}, webs=2)
    assert gateway.chat(temperature=0).ok
    kept, lost = (gateway.chat(temperature=0, stream=True, web=web) for web in (0, 1))
    assert clear_cache(gateway.store) == 1
    gateway.webs[1].kill()
    assert streamed_text(sse_data(kept)) == "".join(words)
    lost.close()
    gateway.wait_idle()


def test_account_cannot_queue_more_than_max_queued_bytes(roomy_gateway, own_redis):
    gateway = roomy_gateway(redis=own_redis, limits={"max_queued_bytes": 4 * MIB})
    other = gateway.new_key()
    gateway.engine.hold()
    with ThreadPoolExecutor(13) as pool:
        replies = [pool.submit(gateway.chat, prompt(MIB - 1000, f"{n} ")) for n in range(12)]
        wait_until(lambda: sum(reply.done() for reply in replies) == 8 and gateway.waiting() == 2)
        assert len(keys(gateway, "payload")) == 4
        others = pool.submit(gateway.chat, prompt(MIB), key=other)
        wait_until(lambda: gateway.waiting() == 3)
        gateway.engine.release()
    replies = sorted([reply.result() for reply in replies], key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in [others.result(), *replies]] == [200] * 5 + [429] * 8
    assert "max_queued_bytes is 4194304" in replies[-1].json()["error"]["message"]
    assert "retry-after" in replies[-1].headers

    lone = prompt(5 * MIB)
    assert gateway.chat(lone).ok
    assert gateway.engine.requests[-1].body["messages"][-1]["content"] == lone
    assert largest_script_argument(own_redis) <= PIECE_BYTES
    gateway.wait_idle()


def test_batch_waits_for_room_and_takes_none_from_the_accounts_other_requests(roomy_gateway):
    gateway = roomy_gateway(limits={"max_queued_bytes": 1000, "pausing": False})  # so a line takes one slot
    bodies = [{"model": "chat", "input": [f"{n} {each}" for each in range(20)]} for n in range(3)]
    lines = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/embeddings", "body": body}
        for n, body in enumerate(bodies)
    ]
    gateway.engine.hold()
    with gateway.client() as client, ThreadPoolExecutor(1) as pool:
        file = client.files.create(
            file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch"
        )
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
        )
        wait_until(lambda: gateway.engine.running == 1)
        chat = pool.submit(gateway.chat)
        wait_until(lambda: any("messages" in request.body for request in gateway.engine.requests))
        assert gateway.waiting() == 0
        gateway.engine.release()
        assert chat.result().ok
        wait_until(lambda: client.batches.retrieve(batch.id).status == "completed", timeout=60)
        output = client.files.content(client.batches.retrieve(batch.id).output_file_id).text
    answers = {line["custom_id"]: line["response"]["body"] for line in map(json.loads, output.splitlines())}
    assert answers == {str(n): gateway.post("/v1/embeddings", body).json() for n, body in enumerate(bodies)}


def test_large_responses_and_documents_are_stored_without_passing_through_a_script(roomy_gateway, own_redis):
    gateway = roomy_gateway(redis=own_redis)
    turns, previous = ["first", prompt(2 * MIB), "third", "fourth"], None
    with gateway.client() as client:
        for turn in turns:
            made = client.responses.create(
                model="chat", input=turn, previous_response_id=previous, background=len(turn) > 9
            )
            wait_until(lambda id=made.id: client.responses.retrieve(id).status == "completed")
            previous = made.id
    assert [message["content"] for message in gateway.engine.requests[-1].body["messages"][::2]] == turns

    document = prompt(MIB).strip()
    made = gateway.post(
        "/v1/document-caches", {"name": "big", "model": "chat", "documents": [{"text": document}]}
    )
    assert made.ok, made.text
    assert DocumentCaches(gateway.store, "tester").get("big").documents[0].text == document
    stored = keys(gateway, "response") + keys(gateway, "document_cache")
    assert {gateway.store.redis.ttl(key) for key in stored} == {-1}
    assert largest_script_argument(own_redis) <= PIECE_BYTES
    gateway.wait_idle()


def test_long_output_of_a_background_response_passes_through_no_script(start_gateway, own_redis):
    gateway = start_gateway({"reply": WORDS}, redis=own_redis)
    with gateway.client() as client:
        made = client.responses.create(model="chat", input="Hi", background=True)
        wait_until(lambda: client.responses.retrieve(made.id).status == "completed")
        assert client.responses.retrieve(made.id).output_text == "".join(WORDS)
    assert largest_script_argument(own_redis) < 2.2 * PIECE_BYTES


def test_large_update_needs_the_lease_and_its_error_quotes_no_text(start_gateway, own_redis):
    gateway = start_gateway(redis=own_redis)
    store = gateway.store
    responses, large = Responses(store, parse_config({})), b"secret " * MIB
    lease = RecordLease(responses.new_id())
    responses.save("tester", lease.id, "", lease.token, output=b"[]")
    with pytest.raises(LeaseLost):
        responses.finish(RecordLease(lease.id), "tester", b"", b"{}", large)
    assert responses.read(lease.id, "output") == [b"[]"]
    responses.drop(lease.id)
    with pytest.raises(LeaseLost):
        responses.finish(lease, "tester", b"", b"{}", large)
    assert keys(gateway, "response") == []

    store.redis.config_set("maxmemory", 1)
    with pytest.raises(redis.exceptions.OutOfMemoryError) as caught:
        responses.save("tester", lease.id, "", output=large)
    store.redis.config_set("maxmemory", 0)
    assert "secret" not in str(caught.value)


def test_stream_that_echoes_a_long_prompt_for_each_choice_is_written_in_pieces(roomy_gateway):
    gateway, text = roomy_gateway(), prompt(MIB)
    body = {"model": "chat", "prompt": text, "echo": True, "n": 16, "temperature": 0, "stream": True}
    assert gateway.post("/v1/completions", body).text.count(text) == 16
    with gateway.post("/v1/completions", body, stream=True) as hit:
        assert hit.headers["x-cache"] == "hit"  # so all its events come at once
        sizes = [len(chunk) for chunk in hit.raw.read_chunked()]
    assert sum(sizes) > 16 * MIB
    assert max(sizes) < 3 * MIB
