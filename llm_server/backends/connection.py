"""HTTP/1.1 to one engine, on plain sockets.

A general client costs a large part of the gateway's CPU for each request and token, and cannot change
its time limit between a stream's first token and the rest. Proxy variables and redirects are ignored.
"""

import os
import re
import socket
import weakref
from collections.abc import Iterator
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from llm_server.backends import failures
from llm_server.config import MIB, BackendConfig
from llm_server.errors import EngineError

if TYPE_CHECKING:
    import ssl

MAX_BODY = 64 * MIB
_MAX_HEAD = 65536
# Firewalls drop idle connections without a word, and a request on one would wait out its time limit.
_MAX_IDLE_SECONDS = 30
_STATUS = re.compile(rb"http/1\.([01]) (\d{3})")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,15})")
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[ \t]*chunked")
_CLOSE = re.compile(rb"\r\nconnection:[ \t]*close")

Idle = list[tuple[socket.socket, float]]


class Reply:
    """One answer. Closing it before its end closes the socket, which is what stops the engine."""

    def __init__(self, sock: socket.socket, root: str, patience: float, idle: Idle | None) -> None:
        self.status = 0
        self.patience = patience  # seconds left to wait for the engine; the reader renews it
        self.heard = False
        self._sock = sock
        self._root = root
        self._idle = idle
        self._buffer = b""
        self._head = b""
        self._ended = False

    def exchange(self, request: bytes) -> None:
        """Send the request and read up to the body."""
        try:
            self._sock.settimeout(self.patience)
            self._sock.sendall(request)
        except TimeoutError:
            raise failures.silent(f"{self._root} does not read the request") from None
        except OSError:
            self._idle = None  # It may have said why before it closed.
        while self.status < 200:
            while (end := self._buffer.find(b"\r\n\r\n")) < 0:
                self._extend_line()
            self._head, self._buffer = self._buffer[:end].lower(), self._buffer[end + 4 :]
            if not (line := _STATUS.match(self._head)):
                raise failures.malformed(f"{self._root} does not speak HTTP")
            self.status = int(line[2])
            if line[1] == b"0" or _CLOSE.search(self._head):
                self._idle = None

    def pieces(self) -> Iterator[bytes]:
        """The body, as it arrives."""
        if _CHUNKED.search(self._head):
            return self._chunks()
        length = _LENGTH.search(self._head)
        return self._sized(int(length[1])) if length else self._until_closed()

    def read(self) -> bytes:
        body = bytearray()
        for piece in self.pieces():
            body += piece
            if len(body) > MAX_BODY:
                raise failures.malformed(f"{self._root} sent more than {MAX_BODY} bytes")
        return bytes(body)

    @property
    def reusable(self) -> bool:
        return self._idle is not None

    def close(self) -> None:
        if self._ended and self._idle is not None and not self._buffer:
            self._idle.append((self._sock, monotonic()))
        else:
            self._sock.close()

    def _chunks(self) -> Iterator[bytes]:
        while True:
            buffer, start, whole = self._buffer, 0, []
            size = -1
            while (end := buffer.find(b"\r\n", start)) >= 0:
                size = self._chunk_size(buffer[start:end])
                start = end + size + 4
                if size == 0 or start > len(buffer):
                    start = end + 2
                    break
                whole.append(buffer[end + 2 : start - 2])
                size = -1
            self._buffer = buffer[start:]
            if whole:
                yield b"".join(whole)
            if size < 0:
                self._extend_line()
                continue
            yield from self._take(size)
            while len(self._buffer) < 2:
                self._extend_line()
            self._buffer = self._buffer[2:]  # Trailers stay behind, and keep the socket out of the pool.
            if size == 0:
                self._ended = True
                return

    def _chunk_size(self, line: bytes) -> int:
        try:
            return abs(int(line.partition(b";")[0], 16))
        except ValueError:
            raise failures.malformed(f"{self._root} sent a broken HTTP chunk") from None

    def _sized(self, size: int) -> Iterator[bytes]:
        yield from self._take(size)
        self._ended = True

    def _take(self, size: int) -> Iterator[bytes]:
        while size:
            data = self._buffer or self._more()
            piece, self._buffer = data[:size], data[size:]
            size -= len(piece)
            yield piece

    def _until_closed(self) -> Iterator[bytes]:
        yield self._buffer
        yield from iter(self._receive, b"")

    def _extend_line(self) -> None:
        if len(self._buffer) > _MAX_HEAD:
            raise failures.malformed(f"{self._root} does not speak HTTP")
        self._buffer += self._more()

    def _more(self) -> bytes:
        if data := self._receive():
            self.heard = True
            return data
        raise failures.cut_off(f"{self._root} closed the connection early")

    def _receive(self) -> bytes:
        started = monotonic()
        try:
            if self.patience <= 0:
                raise TimeoutError
            self._sock.settimeout(self.patience)
            data = self._sock.recv(65536)
        except TimeoutError:
            raise failures.silent(f"{self._root} was silent past its time limit") from None
        except OSError as error:
            raise failures.cut_off(f"{self._root}: {error}") from None
        self.patience -= monotonic() - started
        return data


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
