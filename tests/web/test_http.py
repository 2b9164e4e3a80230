"""HTTP as clients really speak it, byte by byte."""

import http.client
import json
import random
import socket
import sys
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from tests.support.gateway import sse_data, streamed_text
from tests.support.parts import Part, answers, free_port, wait_until

BODY = json.dumps({"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}).encode()
LENGTH = len(BODY)
HELLO = "Hello from the scripted engine."
PROBE = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"


class Client:
    def __init__(self, sock):
        self.send, self.file = sock.sendall, sock.makefile("rb")
        self.socket = sock

    def reply(self):
        """The status, the headers and the body, which has a length."""
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        return status, headers, self.file.read(int(headers.get("content-length", 0)))

    def text(self):
        status, _, body = self.reply()
        assert status == 200, body
        return json.loads(body)["choices"][0]["message"]["content"]


@contextmanager
def connected(gateway):
    with socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), timeout=20) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with closing((client := Client(sock)).file):
            yield client


@pytest.fixture
def raw(gateway):
    with connected(gateway) as client:
        yield client


def head(key, *lines, version="1.1", length=LENGTH, target="/v1/chat/completions"):
    lines = [f"POST {target} HTTP/{version}", "Host: a", f"Authorization: Bearer {key}", *lines]
    return "\r\n".join([*lines, *[f"Content-Length: {length}"] * (length is not None), "", ""]).encode()


def chunked(body, trailer=b""):
    return b"5;note=x\r\n%b\r\n%X\r\n%b\r\n0\r\n%b\r\n" % (body[:5], len(body) - 5, body[5:], trailer)


@pytest.mark.parametrize("seed", range(5))
def test_requests_are_answered_in_order_however_they_are_cut(gateway, raw, seed):
    draw = random.Random(seed)
    # Java's client offers HTTP/2 like this.
    upgrade = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    in_chunks = "Transfer-Encoding: chunked"
    kinds = [
        head(gateway.key) + BODY,
        head(gateway.key) + BODY + b"\r\n",
        head(gateway.key, *upgrade) + BODY,
        head(gateway.key, *upgrade, in_chunks, length=None) + chunked(BODY),
        head(gateway.key, in_chunks, length=None) + chunked(BODY, b"Authorization: Bearer other\r\n"),
        head(gateway.key, target="http://a/v1/chat/%63ompletions?x=1") + BODY,
        head(gateway.key, "Connection: keep-alive", "X-Empty:", version="1.0") + BODY,
    ]
    draw.shuffle(kinds)
    data = PROBE.join(kinds) + PROBE
    while data:
        size = draw.choice([1, 7, 60, 2000])
        raw.send(data[:size])
        data = data[size:]
    for _ in kinds:
        assert raw.text() == HELLO
        assert raw.reply()[2] == b'{"status":"ok"}'


@pytest.mark.parametrize(
    ("data", "status", "code"),
    [
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 20000 + b"\r\n\r\n", 431, "headers_too_large"),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 2_000_000, 431, "headers_too_large"),
        (b"GET / HTTP/1.1\r\n" + b"X: x\r\n" * 101 + b"\r\n", 431, "headers_too_large"),
        (b"GET /" + b"x" * 20000 + b" HTTP/1.1\r\n\r\n", 414, "url_too_long"),
        (b"GET / HTTP/1.1\r\nAuthorization Bearer sk-mistyped\r\n\r\n", 400, "invalid_http"),
        (b"GET http://[sk-mistyped/ HTTP/1.1\r\n\r\n", 400, "invalid_http"),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, "invalid_http"),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400, "invalid_http"),
        (b"POST / HTTP/1.1\r\nContent-Length: " + b"0" * 5000 + b"\r\n\r\n", 400, "invalid_http"),
        (b"CONNECT a:443 HTTP/1.1\r\n\r\n", 400, "invalid_http"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "invalid_http"),
        (b"\x16\x03\x01\x02\x00\x01", 400, "invalid_http"),
    ],
    ids=["line", "huge", "many", "url", "colon", "host", "lengths", "both", "zeros", "connect", "h2", "tls"],
)
def test_what_is_not_http_gets_an_error_in_openais_shape_after_earlier_answers(
    gateway, raw, data, status, code
):
    raw.send(PROBE + data)
    assert raw.reply()[0] == 200
    answered, headers, body = raw.reply()
    error = json.loads(body)["error"]
    assert (answered, error["code"], error["type"]) == (status, code, "invalid_request_error")
    assert (headers["connection"], raw.file.read()) == ("close", b"")
    assert "sk-mistyped" not in gateway.logs() + error["message"]


def test_client_that_asks_leave_to_send_gets_it_unless_it_is_refused(gateway, raw):
    raw.send(head(gateway.key, "Expect: 100-continue"))
    assert raw.reply()[0] == 100
    raw.send(BODY)
    assert raw.text() == HELLO
    raw.send(head("sk-wrong", "Expect: 100-continue", length=10**6))
    status, headers, _ = raw.reply()
    assert (status, headers["connection"], raw.file.read()) == (401, "close", b"")


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_refusal_reaches_a_client_that_sends_all_before_it_reads(raw, connection):
    raw.send(head("sk-wrong", f"Connection: {connection}", length=20_000_000) + b" " * 20_000_000)
    assert raw.reply()[0] == 401
    if connection == "keep-alive":
        raw.send(PROBE)
        assert raw.reply()[0] == 200


def test_body_that_stalls_stops_or_breaks_is_a_408(start_gateway):
    gateway = start_gateway(limits={"client_timeout_seconds": 0.3})
    broken = head(gateway.key, "Transfer-Encoding: chunked", length=None) + b"2\r\n{}\r\nnonsense\r\n"
    for data, stops in ((head(gateway.key) + b"{", False), (head(gateway.key) + b"{", True), (broken, False)):
        with connected(gateway) as client:
            client.send(data)
            if stops:
                client.socket.shutdown(socket.SHUT_WR)
            status, headers, body = client.reply()
            assert (status, json.loads(body)["error"]["code"]) == (408, "body_incomplete")
            assert (headers["connection"], client.file.read()) == ("close", b"")


def test_body_that_breaks_after_its_refusal_gets_no_second_answer(raw):
    raw.send(head("sk-wrong", "Transfer-Encoding: chunked", length=None))
    assert raw.reply()[0] == 401
    raw.send(b"nonsense\r\n")
    assert raw.file.read() == b""


def test_url_with_bare_utf_8_as_curl_sends_it_is_told_what_to_do(raw):
    raw.send("GET /v1/files?after=é HTTP/1.1\r\n\r\n".encode())
    status, _, body = raw.reply()
    assert (status, b"percent-encoded" in body) == (400, True)


def test_base_url_that_ends_in_a_slash_is_served_without_a_redirect(raw, gateway):
    raw.send(head(gateway.key, target="/v1//chat/completions") + BODY)
    assert raw.reply()[0] == 200


def test_head_has_no_body_and_keeps_the_connection(raw):
    raw.send(PROBE.replace(b"GET", b"HEAD") + PROBE)
    assert raw.file.readline().startswith(b"HTTP/1.1 200")
    assert http.client.parse_headers(raw.file)["content-length"] == "15"
    assert raw.reply()[0] == 200


def test_stream_to_an_http_1_0_client_has_no_chunks_and_ends_by_closing(gateway, raw):
    body = BODY[:-1] + b', "stream": true}'
    raw.send(head(gateway.key, "Connection: keep-alive", version="1.0", length=len(body)) + body)
    assert raw.reply()[1]["connection"] == "close"
    frames = raw.file.read().removesuffix(b"\n\n").split(b"\n\n")
    assert all(frame.startswith(b"data: ") for frame in frames)
    assert frames[-1] == b"data: [DONE]"


def test_header_with_an_underscore_cannot_pass_for_one_with_a_hyphen(gateway):
    assert gateway.chat(key="", headers={"x-api-key": f"{gateway.key} "}).ok
    assert gateway.chat(key="", headers={"x_api_key": gateway.key}).status_code == 401


def test_create_app_runs_under_stock_gunicorn(gateway, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "-b", f"127.0.0.1:{port}"]
    command += ["--no-control-socket", f"llm_server.app:create_app({str(gateway.file)!r})"]
    with Part(command, tmp_path / "log", url, lambda: answers(f"{url}/readyz")):
        # What Flask makes of this one must not be remembered for those that follow.
        websocket = {"connection": "upgrade", "upgrade": "websocket"}
        assert requests.post(f"{url}/v1/chat/completions", headers=websocket, timeout=20).status_code == 400
        for _ in range(2):
            reply = requests.post(
                f"{url}/v1/chat/completions",
                json=json.loads(BODY) | {"stream": True},
                headers={"x-api-key": gateway.key},
                timeout=20,
            )
            assert streamed_text(sse_data(reply)) == HELLO
        gateway.engine.hold()
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(head(gateway.key) + BODY)
            wait_until(lambda: gateway.engine.running)
        wait_until(lambda: gateway.engine.cancelled)


def test_pipelined_requests_take_turns_with_other_connections(gateway):
    def position(reply):
        wait_until(lambda: reply[1]["x-request-id"] in gateway.logs())
        return gateway.logs().index(reply[1]["x-request-id"])

    request = b"GET /v1/models HTTP/1.1\r\n\r\n"  # refused for having no key, with no wait for Redis
    with connected(gateway) as flooder, connected(gateway) as other:
        (worker,) = psutil.Process(gateway.webs[0].pid).children()
        for client in (flooder, other):
            client.send(PROBE)
            client.reply()
        flooder.send(request * 2000)
        replies = [flooder.reply()]
        worker.suspend()
        try:
            answered = len(gateway.logs())
            other.send(request)
        finally:
            worker.resume()
        replies += [flooder.reply() for _ in range(1999)]
        assert {reply[0] for reply in replies} == {401}
        passed_over = gateway.logs()[answered : position(other.reply())].count("\n")
        assert passed_over < 10


def test_slow_reader_gets_all_of_a_large_reply_and_a_silent_one_is_logged(start_gateway):
    gateway = start_gateway(limits={"client_timeout_seconds": 3})
    gateway.engine.reply = ["x" * 17_000] * 1000
    with connected(gateway) as client:
        client.send(head(gateway.key) + BODY)
        assert client.file.readline().startswith(b"HTTP/1.1 200")
        left = int(http.client.parse_headers(client.file)["content-length"])
        assert left > 17_000_000
        while left:  # for three times the timeout, at the least
            data = client.file.read(min(left, 100_000))
            assert data
            left -= len(data)
            time.sleep(0.06)
        assert " 499 " not in gateway.logs()
        client.send(head(gateway.key) + BODY)
        wait_until(lambda: " 499 " in gateway.logs())
