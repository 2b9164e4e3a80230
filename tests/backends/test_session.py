"""Calls that are not streams: their errors, limits and pooled connections."""

import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from llm_server.backends import response, transport
from llm_server.backends.endpoint import Endpoint
from llm_server.backends.session import EngineSession
from llm_server.config import BackendConfig
from llm_server.errors import EngineError
from tests.support.parts import wait_until

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Handler(socketserver.StreamRequestHandler):
    """Gives each request the next of `server.responses`, and hangs up after the last or at an empty one.

    A response is bytes, or a function that is given the socket.
    """

    def handle(self):
        server = self.server
        server.opened += 1
        with suppress(OSError):
            while head := b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b"")):
                server.heads.append(head)
                step = server.responses.pop(0)
                step(self.connection) if callable(step) else self.connection.sendall(step)
                if not (step and server.responses):
                    break
        server.closed += 1


@pytest.fixture
def server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.heads, server.opened, server.closed = [], 0, 0
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def session(server):
    with EngineSession(Endpoint(BackendConfig(server.url))) as session:
        yield session


def error_code(session, timeout=30):
    with pytest.raises(EngineError) as raised:
        session.fetch("/", None, timeout)
    return raised.value.code


@pytest.mark.parametrize("whole", [OK, CHUNKED + b"2\r\n{}\r\n0"])
def test_response_that_is_cut_short_anywhere_is_an_error(server, session, whole):
    for size in range(len(whole)):
        server.responses = [whole[:size]]
        assert error_code(session) == "engine_cut_off", whole[:size]


@pytest.mark.parametrize(
    "sent", [b"-ERR unknown command\r\n\r\n", b"x" * 180_000, CHUNKED + b"zz\r\n"], ids=len
)
def test_response_that_is_not_http_is_an_error(server, session, sent):
    server.responses = [sent]
    assert error_code(session) == "engine_bad_reply"


@pytest.mark.parametrize("status", [b"200 OK", b"302 Found\r\nLocation: /elsewhere"])
def test_endless_body_is_refused(server, session, monkeypatch, status):
    def endless(sock):
        sock.sendall(b"HTTP/1.1 %b\r\n\r\n" % status)
        for _ in range(100_000):
            sock.sendall(b"x" * 1000)
        server.sent_all = True

    monkeypatch.setattr(response, "MAX_BODY", 100)
    server.responses, server.sent_all = [endless], False
    assert error_code(session) == "engine_bad_reply"
    wait_until(lambda: server.closed == 1)
    assert not server.sent_all


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_time_limit_covers_the_whole_response_though_bytes_keep_coming(server, session, start):
    def trickle(sock):
        sock.sendall(start)
        for _ in range(1000):
            sock.sendall(b"x")
            time.sleep(0.01)

    server.responses = [trickle]
    assert error_code(session, timeout=0.3) == "engine_timeout"
    wait_until(lambda: server.closed == 1)


def test_redirects_cookies_and_netrc_are_ignored(server, session, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    moved = b"HTTP/1.1 307 X\r\nLocation: /elsewhere\r\nSet-Cookie: a=b\r\nContent-Length: 0\r\n\r\n"
    server.responses = [moved, OK]
    assert [session.fetch("/", None, 30) for _ in range(2)] == [(307, b""), (200, b"{}")]
    assert server.heads[0] == server.heads[1] and b"Authorization" not in server.heads[0]


def test_pooled_connection_that_closes_under_a_request_is_replaced_once(server, session):
    server.responses = [OK, b"", OK, b"", b"", OK]
    assert [session.fetch("/", None, 30) for _ in range(2)] == [(200, b"{}")] * 2
    assert error_code(session) == "engine_cut_off"
    assert (server.opened, server.responses) == (3, [OK])


def test_connection_is_reused_unless_it_was_idle_too_long(server, session, monkeypatch):
    server.responses = [OK] * 3
    session.fetch("/", None, 30)
    session.fetch("/", None, 30)
    assert server.opened == 1
    monkeypatch.setattr(transport, "MAX_IDLE_SECONDS", 0)
    session.fetch("/", None, 30)
    assert server.opened == 2


KILLED = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from llm_server.backends import connect
from llm_server.config import BackendConfig

backend = connect(BackendConfig(sys.argv[1]), "llama.cpp")
assert "requests" not in sys.modules
call = gevent.spawn(backend.erase_slot, 0)
gevent.get_hub().threadpool.apply(input)
call.kill()
input()
"""


@pytest.mark.parametrize("sent", [b"HTTP/1.1 2", OK[:-1], b"HTTP/1.0 200 OK\r\n\r\n{"])
def test_killing_the_greenlet_closes_the_socket(server, sent):
    def hang(sock):
        sock.sendall(sent)
        server.answered = True
        while sock.recv(1000):
            pass

    server.responses, server.answered = [hang], False
    with subprocess.Popen([sys.executable, "-c", KILLED, server.url], stdin=subprocess.PIPE) as process:
        try:
            wait_until(lambda: server.answered)
            process.stdin.write(b"\n")
            process.stdin.flush()
            wait_until(lambda: server.closed == 1)
            assert process.poll() is None
        finally:
            process.kill()
