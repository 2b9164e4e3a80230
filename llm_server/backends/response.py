"""Reads a streamed HTTP response from a socket, within a time limit that the caller can renew."""

import socket
from collections.abc import Iterable, Iterator
from time import monotonic

import gevent.socket
import httptools

from llm_server.backends import failures
from llm_server.config import MIB
from llm_server.runtime.sockets import Watch, send_all

MAX_BODY = 64 * MIB
_MAX_HEADER_BYTES = 65536

IdleSockets = list[tuple[socket.socket, float]]  # each with the time of its last use, oldest first


def read_bounded(pieces: Iterable[bytes], root: str) -> bytes:
    """A whole response body, or an error once it passes MAX_BODY."""
    body = bytearray()
    for piece in pieces:
        body += piece
        if len(body) > MAX_BODY:
            raise failures.malformed(f"{root} sent more than {MAX_BODY} bytes")
    return bytes(body)


class StreamResponse:
    """Closing a response before its end closes the socket, which is what stops the engine.

    A complete response gives its socket to `idle`, if there is one. The `on_*` methods are httptools'
    callbacks.
    """

    def __init__(self, sock: socket.socket, root: str, read_timeout: float, idle: IdleSockets | None) -> None:
        self.status = 0
        self.read_timeout = read_timeout  # Every wait for the engine counts it down. The caller renews it.
        self.received_any = False
        self.retry_after = ""  # the header
        self._sock = sock
        self._root = root
        self._idle = idle
        self._body: list[bytes] = []  # parsed, and not yet handed to the caller
        self._header_bytes = 0  # received since the last byte of the body
        self._ends_at_eof = True
        self._complete = False
        self.on_body = self._body.append  # A built-in, so that a token costs no call of a Python function.
        self._parser = httptools.HttpResponseParser(self)
        # These guard a server against smuggled requests. Here they would only turn a sloppy engine away.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True, lenient_spaces_after_chunk_size=True
        )
        # A Watch cannot serve TLS, where decrypted bytes can be waiting though the socket is not readable.
        self._watch = Watch(sock.fileno()) if type(sock) is gevent.socket.socket else None

    def start(self, request: bytes) -> None:
        """Send the request, and read the response's status and headers."""
        try:
            self._sock.settimeout(self.read_timeout)
            send_all(self._sock, request)
        except TimeoutError:
            raise failures.timed_out(f"{self._root} does not read the request") from None
        except OSError:
            self._idle = None  # The engine may have sent an error before it closed, so read on.
        while not self.status:
            self._parse_more()
            self.received_any = True

    def pieces(self) -> Iterator[bytes]:
        """The body, as it arrives."""
        body = self._body
        while True:
            if body:
                piece = b"".join(body)
                body.clear()
                self._header_bytes = 0
                yield piece
            if self._complete:
                return
            self._parse_more()

    def read(self) -> bytes:
        return read_bounded(self.pieces(), self._root)

    @property
    def reusable(self) -> bool:
        return self._idle is not None

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        del self._parser  # It refers back to this object, and a cycle would wait for garbage collection.
        if self._complete and self._idle is not None:
            self._idle.append((self._sock, monotonic()))
        else:
            self._sock.close()

    def on_message_begin(self) -> None:
        if self._complete:
            raise httptools.HttpParserError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-length" or (name == b"transfer-encoding" and b"chunked" in value.lower()):
            self._ends_at_eof = False
        elif name == b"retry-after":
            self.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # Skip interim ones, such as 100 Continue.
            self.status = status
            if not self._parser.should_keep_alive():
                self._idle = None

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)

    def _parse_more(self) -> None:
        """Wait for the next bytes from the engine, and give them to the parser."""
        started = monotonic()
        try:
            if self.read_timeout <= 0:
                raise TimeoutError
            if self._watch:
                self._watch.wait(started + self.read_timeout)
            else:
                self._sock.settimeout(self.read_timeout)
            data = self._sock.recv(65536)
        except TimeoutError:
            raise failures.timed_out(f"{self._root} was silent past its time limit") from None
        except OSError as error:
            raise failures.cut_off(f"{self._root}: {error}") from None
        self.read_timeout -= monotonic() - started
        if not data:
            if not (self.status and self._ends_at_eof):
                raise failures.cut_off(f"{self._root} closed the connection early")
            self._complete = True
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if not self._complete:
                raise failures.malformed(f"{self._root} does not speak HTTP: {error}") from None
            self._idle = None  # Stray bytes after the response spoil only the connection.
        if not self._body:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:  # httptools has no limit of its own.
                raise failures.malformed(f"{self._root} sent more than {_MAX_HEADER_BYTES} bytes of headers")
