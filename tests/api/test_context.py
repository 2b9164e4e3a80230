"""What holds for every route: keys, errors, limits on input, CORS and the log."""

import json
import re

import pytest
import requests

from llm_server.api.address import client_address
from llm_server.api.headers import duration
from tests.support.gateway import sse_data, streamed_text
from tests.support.nginx import nginx
from tests.support.parts import wait_until

CHAT = "/v1/chat/completions"


def assert_error(reply, status, says):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert says in error["message"]
    assert reply.headers["x-request-id"].startswith("req_")


def test_missing_wrong_and_read_only_keys_are_refused(gateway):
    assert_error(gateway.chat(key=""), 401, "API key is required")
    assert_error(gateway.chat(key="sk-wrong"), 401, "wrong")
    assert_error(gateway.chat(key=gateway.new_key(role="read-only")), 403, "read-only")
    assert gateway.chat(key="", headers={"x-api-key": gateway.key}).ok


def test_redis_never_holds_a_secret(gateway):
    redis, secret = gateway.store.redis, gateway.key[3:].encode()
    keys = redis.keys(gateway.config.server.redis_prefix + "key*")
    assert keys
    assert not any(
        secret in key or secret in (redis.get(key) if redis.type(key) == b"string" else b"") for key in keys
    )


def test_unknown_route_and_method_have_openais_shape(gateway):
    assert_error(gateway.get("/v1/nothing"), 404, "/v1/nothing")
    assert_error(reply := gateway.get(CHAT), 405, "GET")
    assert "POST" in reply.headers["allow"]


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "chat",', "not valid JSON"),
        (b'{"model": "chat", "messages": [{"role": "user", "content": "\xff"}]}', "not valid JSON"),
        (b'{"model": "chat", "messages": [{"role": "user", "content": "\\ud83d x"}]}', "surrogate"),
        (b"[]", "object"),
        (b'{"x": ' + b"[" * 1_000_000, "max_json_depth"),
    ],
    ids=["empty", "cut", "not-utf8", "surrogate", "array", "deep"],
)
def test_broken_body_is_a_400_that_says_why(gateway, body, says):
    assert_error(gateway.request("POST", CHAT, data=body), 400, says)


def test_body_with_a_byte_order_mark_or_in_chunks_is_read(gateway):
    body = json.dumps({"model": "chat", "messages": [{"role": "user", "content": "[{" * 200}]}).encode()
    assert gateway.request("POST", CHAT, data=b"\xef\xbb\xbf" + body).ok
    assert gateway.request("POST", CHAT, data=iter([body[:50], body[50:]])).ok


def test_input_past_a_limit_is_refused_by_the_limits_name(start_gateway):
    gateway = start_gateway(limits={"max_body_bytes": 2000, "max_messages": 3, "max_n": 2, "max_inputs": 2})
    assert_error(gateway.chat("x" * 2000), 413, "max_body_bytes")
    assert_error(gateway.request("POST", CHAT, data=iter([b" " * 1500] * 2)), 413, "max_body_bytes")
    assert_error(gateway.chat([{"role": "user", "content": "Hi"}] * 4), 400, "max_messages")
    assert_error(gateway.chat(n=3), 400, "max_n")
    assert_error(gateway.post("/v1/embeddings", {"model": "chat", "input": ["a"] * 3}), 400, "max_inputs")
    assert not gateway.engine.requests


def test_browser_clients_may_call_the_api_but_not_the_admin_routes(start_gateway):
    gateway = start_gateway(server={"cors_origins": ["https://chat.example"]})
    origin = {"origin": "https://chat.example"}
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-os",
    }
    preflight = gateway.request("OPTIONS", CHAT, key="", headers=origin | asks)
    assert preflight.ok
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    for reply in (preflight, gateway.chat(headers=origin), gateway.chat(key="", headers=origin)):
        assert reply.headers["access-control-allow-origin"] == "https://chat.example"
        assert "x-queue-position" in reply.headers["access-control-expose-headers"]
    for reply in (
        gateway.chat(headers={"origin": "https://other.example"}),
        gateway.get("/admin/api/stats", headers=origin),
    ):
        assert "access-control-allow-origin" not in reply.headers


def test_each_request_leaves_one_log_line_with_no_key_or_prompt(gateway):
    key = gateway.new_key('eve" status=200')
    replies = [gateway.chat("my secret plan", key=key), gateway.get("/v1/x%0Aforged line", key=key)]
    for reply in replies:
        wait_until(lambda reply=reply: reply.headers["x-request-id"] in gateway.logs())
    logs = gateway.logs()
    (line,) = [line for line in logs.splitlines() if replies[0].headers["x-request-id"] in line]
    assert re.search(r'POST "/v1/chat/completions" 200 \d+ms account="eve\\" status=200" model=chat', line)
    assert not any(text in logs for text in (key, "my secret plan", "scripted engine", "\nforged"))


def test_stream_through_nginx_is_neither_buffered_nor_timed_out(start_gateway, tmp_path):
    gateway = start_gateway(server={"stream_grace_seconds": 0.1, "stream_comment_seconds": 0.25})
    with nginx(
        tmp_path / "nginx", f"location / {{ proxy_pass {gateway.url}; proxy_read_timeout 2s; }}"
    ) as proxy:
        gateway.engine.hold()
        body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
        reply = requests.post(
            proxy.url + CHAT, json=body, headers={"x-api-key": gateway.key}, stream=True, timeout=30
        )
        lines = filter(None, reply.iter_lines(chunk_size=None))
        assert all(next(lines).startswith(b":") for _ in range(12))  # three seconds of them
        gateway.engine.release()
        assert list(lines)[-1] == b"data: [DONE]"


def test_comments_can_be_switched_off(start_gateway):
    gateway = start_gateway(
        server={"stream_grace_seconds": 0.01, "stream_comment_seconds": 0.01, "stream_comments": False}
    )
    gateway.engine.pace = 0.05
    reply = gateway.chat(stream=True)
    assert not re.search(r"^:", reply.text, re.MULTILINE)
    assert streamed_text(sse_data(reply)) == "Hello from the scripted engine."


def test_forwarded_address_counts_only_from_a_listed_proxy():
    environ = {"REMOTE_ADDR": "::ffff:10.0.0.1", "HTTP_X_FORWARDED_FOR": "junk, 192.0.2.7:5000"}
    assert client_address(environ, []) == "10.0.0.1"
    assert client_address(environ, ["10.0.0.0/8"]) == "192.0.2.7"
    assert client_address(environ, ["10.0.0.1", "192.0.2.7"]) == "192.0.2.7"


def test_durations_are_written_as_openai_writes_them():
    assert [duration(each) for each in (0, 0.012, 1, 1.5, 360, 3601)] == [
        "0s",
        "12ms",
        "1s",
        "1.5s",
        "6m0s",
        "1h0m1s",
    ]
