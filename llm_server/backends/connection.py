"""HTTP/1.1 to one engine, on plain sockets.

urllib3 takes more CPU for each request and each token (benchmarks/engine_link.py), and cannot change
its time limit between a stream's first token and the rest. Proxy variables and redirects are ignored.
"""

import os
import socket
import weakref
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from llm_server.backends import failures
from llm_server.backends.answer import Idle, Reply
from llm_server.config import BackendConfig
from llm_server.errors import EngineError

if TYPE_CHECKING:
    import ssl

# Firewalls drop idle connections without a word, and a request on one would wait out its time limit.
_MAX_IDLE_SECONDS = 30


class Link:
    """The connections to one engine. Any number of greenlets or threads may share it."""

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._root = config.root
        self._url = urlsplit(config.root)
        self._prefix = quote(self._url.path, safe="/%:@").encode()
        self._address: tuple[socket.AddressFamily, Any] | None = None
        self._idle: Idle = []
        weakref.finalize(self, _close_all, self._idle)

    def send(self, path: str, body: bytes | None, patience: float, *, keep: bool = True) -> Reply:
        """POST the JSON `body`, or GET if there is none. The caller closes the reply."""
        request = b"%b %b%b HTTP/1.1\r\n%b%b%b\r\n%b" % (
            b"GET" if body is None else b"POST",
            self._prefix,
            path.encode(),
            self._headers,
            b"" if keep else b"Connection: close\r\n",
            b"" if body is None else b"Content-Type: application/json\r\nContent-Length: %d\r\n" % len(body),
            body or b"",
        )
        sock = self._pooled() if keep else None
        while True:
            reply = Reply(sock or self._connect(), self._root, patience, self._idle if keep else None)
            try:
                reply.exchange(request)
            except BaseException as error:
                reply.close()
                closed = isinstance(error, EngineError) and error.status == 502 and not reply.heard
                if not (sock and closed):
                    raise
                sock = None  # The engine had closed the pooled connection, so try a new one.
            else:
                return reply

    def close(self) -> None:
        _close_all(self._idle)

    @cached_property
    def _headers(self) -> bytes:
        headers = b"Host: %b\r\nUser-Agent: llm-server\r\nAccept: */*\r\nAccept-Encoding: identity\r\n"
        headers %= self._url.netloc.encode("idna")
        if name := self._config.api_key_env:
            key = os.environ.get(name, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise failures.misconfigured(f"{self._root}: api_key_env names {name}, which holds no key")
            headers += b"Authorization: Bearer %b\r\n" % key.encode()
        return headers

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        import ssl

        try:
            return ssl.create_default_context(cafile=self._config.ca_file or None)
        except OSError as error:
            raise failures.misconfigured(f"ca_file {self._config.ca_file}: {error}") from None

    def _pooled(self) -> socket.socket | None:
        try:
            sock, since = self._idle.pop()
        except IndexError:
            return None
        if monotonic() - since < _MAX_IDLE_SECONDS:
            return sock
        sock.close()
        self.close()  # The rest are older still.
        return None

    def _connect(self) -> socket.socket:
        tls = self._tls if self._url.scheme == "https" else None
        sock = None
        try:
            # A look-up costs a trip to a thread under gevent, so the address stays until it fails.
            if known := self._address:
                sock = socket.socket(known[0])
                sock.settimeout(self._config.connect_seconds)
                sock.connect(known[1])
            else:
                port = self._url.port or (443 if tls else 80)
                sock = socket.create_connection((self._url.hostname, port), self._config.connect_seconds)
                self._address = (sock.family, sock.getpeername())
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return tls.wrap_socket(sock, server_hostname=self._url.hostname) if tls else sock
        except BaseException as error:
            if sock:
                sock.close()
            if not isinstance(error, OSError):
                raise
            self._address = None
            raise failures.unreachable(f"cannot connect to {self._root}: {error}") from None


def _close_all(idle: Idle) -> None:
    while idle:
        idle.pop()[0].close()
