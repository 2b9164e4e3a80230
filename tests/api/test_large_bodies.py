"""What a request costs follows its size, whether it is served or refused."""

import gzip
import json

import psutil
import pytest

from tests.support.parts import wait_until

MB = 10**6
CHAT = "/v1/chat/completions"
HI = b'"messages":[{"role":"user","content":"Hi"}]'


def web_memory(gateway):
    (worker,) = psutil.Process(gateway.webs[0].pid).children()
    return worker.memory_info().rss


@pytest.mark.parametrize("fault", ["too long", "bad JSON", "broken off"])
def test_memory_of_refused_requests_goes_back_to_the_system(gateway, fault):
    body = b'{"model":"chat","messages":[{"role":"user","content":"%b"}]}' % (b"word " * 6 * MB)
    before = web_memory(gateway)
    for _ in range(4):
        if fault == "broken off":
            with gateway.connect() as client:
                head = (
                    f"POST {CHAT} HTTP/1.1\r\nx-api-key: {gateway.key}\r\nContent-Length: {len(body)}\r\n\r\n"
                )
                client.sendall(head.encode() + body[:-1])
        else:
            data = body if fault == "too long" else body[:-1]
            assert gateway.request("POST", CHAT, data=data).status_code == 400
    wait_until(lambda: web_memory(gateway) < before + 15 * MB)


@pytest.mark.parametrize(
    ("path", "template", "item", "says"),
    [
        ("/v1/responses", b'{"input":[%b{}]}', b"{},", "objects and arrays"),
        ("/v1/responses", b'{"input":[%b{}]}', b'{"type":"no such type"},', "max_messages"),
        ("/v1/messages", b'{"messages":[%b{}]}', b"[],", "objects and arrays"),
        ("/v1/document-caches", b'{"documents":[%b{}]}', b"{},", "objects and arrays"),
        ("/v1/completions", b'{"prompt":[%b1]}', b"1,", "max_json_values"),
        ("/v1/embeddings", b'{"input":[[%b1]]}', b"1,", "max_json_values"),
        (CHAT, b'{%b,"guided_json":{"enum":[%%b1]}}' % HI, b'"a label",', "'guided_json' takes"),
        (
            CHAT,
            b'{%b,"tools":[%%b{}]}' % HI,
            b'{"type":"function","function":{"name":"f"}},',
            "'tools' takes",
        ),
        ("/generate", b'{"inputs":"a","parameters":{"guided_grammar":"%b"}}', b"a", "guided_grammar' takes"),
    ],
)
def test_limit_applies_before_the_field_is_decoded(gateway, path, template, item, says):
    reply = gateway.request("POST", path, data=template % (item * (6 * MB // len(item))))
    assert (reply.status_code, says in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("common", "sent"),
    [
        ({"guided_choice": [f"label {number}" for number in range(12_000)]}, "grammar"),
        ({"stop": [f"{number:01000}" for number in range(64)]}, "stop"),
    ],
    ids=["choices", "stop strings"],
)
def test_what_the_prompts_have_in_common_is_queued_once_and_reaches_each_call(gateway, common, sent):
    engine, store = gateway.engine, gateway.store
    body = {"model": "chat", "prompt": ["a"] * 2048, "temperature": 0, "stream": True} | common
    before = store.redis.info("stats")["total_net_input_bytes"]
    engine.hold()
    with gateway.post("/v1/completions", body, stream=True) as reply:
        assert reply.ok
        # Every call with a copy of its own would come to 130 MB or more.
        assert store.redis.info("stats")["total_net_input_bytes"] - before < 40 * MB
    gateway.wait_idle()
    engine.release()
    engine.requests.clear()
    engine.reply = "label 7"
    assert gateway.post("/v1/completions", body | {"prompt": ["a", "b", "c"], "stream": False}).ok
    assert sorted(seen.prompt for seen in engine.requests) == ["a", "b", "c"]
    assert all(seen.body[sent] and seen.body["temperature"] == 0 for seen in engine.requests)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/files"])
def test_compressed_body_is_a_415(gateway, path):
    data = gzip.compress(json.dumps({"model": "chat"}).encode())
    reply = gateway.request("POST", path, data=data, headers={"content-encoding": "gzip"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (415, "unsupported_content_encoding")
