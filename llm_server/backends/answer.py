"""Reads one HTTP/1.1 answer from a socket, within a time limit that its reader can renew."""

import re
import socket
from collections.abc import Iterator
from time import monotonic

import gevent.socket

from llm_server.backends import failures
from llm_server.config import MIB
from llm_server.sockets import Watch, send_all

MAX_BODY = 64 * MIB
_MAX_HEAD = 65536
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
        # Not for TLS, where bytes can be waiting though the socket has none.
        self._watch = Watch(sock.fileno()) if type(sock) is gevent.socket.socket else None

    def exchange(self, request: bytes) -> None:
        """Send the request and read up to the body."""
        try:
            self._sock.settimeout(self.patience)
            send_all(self._sock, request)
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
        if self._watch:
            self._watch.close()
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
            if self._watch:
                self._watch.wait(started + self.patience)
            else:
                self._sock.settimeout(self.patience)
            data = self._sock.recv(65536)
        except TimeoutError:
            raise failures.silent(f"{self._root} was silent past its time limit") from None
        except OSError as error:
            raise failures.cut_off(f"{self._root}: {error}") from None
        self.patience -= monotonic() - started
        return data
