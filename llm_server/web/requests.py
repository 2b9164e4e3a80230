"""The requests of one connection, as WSGI environments. llhttp parses them."""

import functools
import socket
from collections import deque
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import unquote_to_bytes

import httptools

from llm_server.errors import GatewayError
from llm_server.runtime.pacing import before_pass_over, yield_to_loop
from llm_server.runtime.sockets import Watch

# Longer than proxies keep an idle connection (60 s), so that they never reuse one that we have just closed.
KEEP_ALIVE_SECONDS = 75
LINGER_SECONDS = 10  # how long a client that has been refused may go on sending
MAX_LINE_BYTES = 8190
MAX_HEADERS = 100
_MAX_HEAD_BYTES = (MAX_HEADERS + 1) * (MAX_LINE_BYTES + 2)
_PARSE_BYTES = 2048  # parsed at once: as WSGI environments, pipelined requests take 50 times their size
_BAD_URL = "the URL is malformed, or holds characters that must be percent-encoded"


class HttpRequest:
    """One request, which is also its own `wsgi.input`. Reading raises OSError if the body stops short."""

    __slots__ = ("ended", "environ", "expects_continue", "keep_alive", "reader", "unread")

    def __init__(self, reader: "RequestReader", environ: dict[str, Any], keep_alive: bool) -> None:
        self.reader = reader
        self.environ = environ
        self.keep_alive = keep_alive
        self.expects_continue = "HTTP_EXPECT" in environ and environ["SERVER_PROTOCOL"] == "HTTP/1.1"
        self.ended = False
        self.unread = bytearray()
        environ["wsgi.input"] = self

    def read(self, size: int = -1) -> bytes:
        unread = self.unread
        while not self.ended and not 0 <= size <= len(unread):
            try:
                self.reader.receive_body(self)
            except OSError:
                self.keep_alive = False
                raise
        size = len(unread) if size < 0 else size
        before_pass_over(min(size, len(unread)))
        data = bytes(memoryview(unread)[:size])
        del unread[:size]
        return data


class RequestReader:
    """The methods named on_… are the parser's callbacks."""

    def __init__(self, client: socket.socket, environ: dict[str, Any]) -> None:
        self._client = client
        self._environ = environ
        self._watch = Watch(client.fileno())
        self._parser = httptools.HttpRequestParser(self)
        self._ready: deque[HttpRequest] = deque()
        self._arriving: HttpRequest | None = None  # the one whose body is on the way
        self._unparsed = b""  # received, and left until the requests before it are answered
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._pending = 0  # bytes that the parser has had and not yet handed over
        self._error: GatewayError | None = None

    def next(self) -> HttpRequest:
        """Raises OSError if none comes, and GatewayError for one that is not valid."""
        if self._ready or self._unparsed:
            yield_to_loop()  # a pipelined request never waits for the socket, so let other connections in
        deadline = monotonic() + KEEP_ALIVE_SECONDS
        while not self._ready:
            if self._arriving:  # already answered, so discard the rest of its body
                self._arriving.unread.clear()
                if self._error:
                    self.linger()  # an error response now would be taken for the next request's
            if self._error:
                raise self._error
            self._advance(deadline)
        return self._ready.popleft()

    def receive_body(self, request: HttpRequest) -> None:
        if self._error:
            raise ConnectionError(self._error.message)
        if request.expects_continue:
            request.expects_continue = False
            self._client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._advance(monotonic() + (self._client.gettimeout() or KEEP_ALIVE_SECONDS))

    def linger(self) -> NoReturn:
        """Discard input for a while: closing with unread data resets the connection, losing the response."""
        self._client.shutdown(socket.SHUT_WR)
        deadline = monotonic() + LINGER_SECONDS
        while True:
            self._receive(deadline)

    def close(self) -> None:
        self._watch.close()
        # These refer back to the reader, and only the garbage collector would free such a cycle.
        del self._parser, self._ready, self._arriving, self._error

    def on_url(self, part: bytes) -> None:
        self._url += part
        if len(self._url) > MAX_LINE_BYTES:
            raise GatewayError(414, "url_too_long", f"The URL is longer than {MAX_LINE_BYTES} bytes.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if len(name) + len(value) > MAX_LINE_BYTES or len(self._headers) > MAX_HEADERS:
            raise _too_many_headers()

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        url, environ = httptools.parse_url(self._url), self._environ.copy()
        path = url.path or b"/"
        environ["REQUEST_METHOD"] = parser.get_method().decode()
        environ["PATH_INFO"] = (unquote_to_bytes(path) if b"%" in path else path).decode("latin-1")
        environ["QUERY_STRING"] = url.query.decode("latin-1") if url.query else ""
        environ["SERVER_PROTOCOL"] = f"HTTP/{parser.get_http_version()}"
        for name, value in self._headers:
            if key := _environ_key(name):
                text = value.rstrip(b" \t").decode("latin-1")
                environ[key] = f"{environ[key]},{text}" if key in environ else text
        if len(environ.get("CONTENT_LENGTH", "")) > 20:  # the parser takes any number of zeros; int does not
            raise _not_http("Content-Length is too long")
        self._pending = 0
        self._arriving = HttpRequest(self, environ, parser.should_keep_alive())
        self._ready.append(self._arriving)

    def on_body(self, part: bytes) -> None:
        assert self._arriving
        self._arriving.unread += part
        self._pending = 0

    def on_message_complete(self) -> None:
        if request := self._arriving:
            request.ended, request.expects_continue = True, False
            self._arriving, self._url, self._headers = None, b"", []

    def _advance(self, deadline: float) -> None:
        """Parse what has come, or else wait for more. Stop early once requests are waiting their turn."""
        data, parsed = self._unparsed or self._receive(deadline), 0
        while parsed < len(data) and len(self._ready) < 2:
            self._parse(data[parsed : parsed + _PARSE_BYTES])
            parsed += _PARSE_BYTES
        self._unparsed = data[parsed:]

    def _receive(self, deadline: float) -> bytes:
        if monotonic() > deadline:
            raise TimeoutError
        self._watch.wait(deadline)
        if not (data := self._client.recv(65536)):
            raise ConnectionError("the client closed the connection")
        return data

    def _parse(self, data: bytes) -> None:
        """Feed the parser. An error is stored for later, so that earlier requests are still answered."""
        self._pending += len(data)
        while not self._error:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__ or error
                # The parser's reasons are fixed phrases, but that for a URL quotes it, and may hold a key.
                reason = _BAD_URL if isinstance(cause, httptools.HttpParserInvalidURLError) else cause
                self._error = cause if isinstance(cause, GatewayError) else _not_http(str(reason))
        if self._pending > _MAX_HEAD_BYTES:
            self._error = _too_many_headers()

    def _without_upgrade(self) -> bytes:
        """The request's head without its Upgrade header, to be parsed again.

        Java's client offers HTTP/2 with every request, and the parser then skips the body.
        """
        parser = self._parser
        if (method := parser.get_method()) == b"CONNECT":
            self._error = _not_http("CONNECT is for proxies")
            return b""
        lines = [b"%b %b HTTP/%b" % (method, self._url, parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self._headers if header[0].lower() != b"upgrade"]
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", []
        return b"\r\n".join([*lines, b"", b""])


@functools.lru_cache(maxsize=256)
def _environ_key(name: bytes) -> str:
    """A header's WSGI key. Empty for a name with an underscore, which could spoof a proxy's header."""
    key = name.decode().upper().replace("-", "_")
    return "" if b"_" in name else key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


def _too_many_headers() -> GatewayError:
    limit = f"A request may have {MAX_HEADERS} headers of {MAX_LINE_BYTES} bytes each."
    return GatewayError(431, "headers_too_large", limit)


def _not_http(reason: str) -> GatewayError:
    return GatewayError(400, "invalid_http", f"The request is not valid HTTP: {reason}.")
