"""What an engine's session needs beneath `requests`, which has no setting for any of it.

- A time limit on the whole response. That of requests starts again with each byte.
- The streams' way to connect, so that both trust the same certificates and fail with the same errors.
- No error from a pooled connection that the engine or a firewall has closed.
"""

import http.client
import io
import socket
from time import monotonic
from typing import Any

from urllib3 import HTTPConnectionPool, HTTPResponse
from urllib3.connection import HTTPConnection

from llm_server.backends.endpoint import MAX_IDLE_SECONDS, Endpoint

_MAX_IDLE_CONNECTIONS = 1024  # as many as a backend can have slots


class StaleConnection(Exception):
    """The engine closed a pooled connection instead of answering on it. The request can be sent again."""


class _DeadlineReader(io.RawIOBase):
    """Reads a socket, and takes the socket's timeout as the limit for all reads together."""

    def __init__(self, sock: socket.socket) -> None:
        self.at_eof = False
        self._sock = sock
        self._file = sock.makefile("rb", buffering=0)
        self._deadline = monotonic() + (sock.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (seconds_left := self._deadline - monotonic()) <= 0:
            raise TimeoutError
        self._sock.settimeout(seconds_left)
        size = self._file.readinto(buffer)
        self.at_eof = not size
        return size

    def close(self) -> None:
        self._file.close()
        super().close()


class _DeadlineResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp.close()
        self._reader = _DeadlineReader(sock)
        self.fp = io.BufferedReader(self._reader)

    def begin(self) -> None:
        """http.client takes headers that were cut short for complete ones, or for a bad status line."""
        try:
            super().begin()
        except http.client.BadStatusLine as error:
            if isinstance(error, ConnectionError) or not self._reader.at_eof:
                raise
        if self._reader.at_eof:
            raise http.client.IncompleteRead(b"")


class _Connection(HTTPConnection):
    response_class = _DeadlineResponse

    def __init__(self, *args: Any, endpoint: Endpoint, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._endpoint = endpoint
        self._last_used: float | None = None  # None until this socket has carried a response

    def connect(self) -> None:
        self.sock = self._endpoint.connect()
        self.sock.settimeout(self.timeout)
        self._last_used = None

    @property
    def is_connected(self) -> bool:
        """The pool asks this before it reuses a connection."""
        return monotonic() - (self._last_used or 0) < MAX_IDLE_SECONDS and super().is_connected

    def request(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().request(*args, **kwargs)
        except TimeoutError:
            raise
        except OSError:
            pass  # The engine may have sent an error before it closed, so read on.

    def getresponse(self) -> HTTPResponse:  # type: ignore[override]  # as urllib3's own
        try:
            response = super().getresponse()
        except OSError as error:
            if self._last_used is None or isinstance(error, TimeoutError):
                raise
            raise StaleConnection from None
        self._last_used = monotonic()
        return response


class EnginePool(HTTPConnectionPool):
    """It serves https too, since `Endpoint.connect` does the TLS handshake."""

    ConnectionCls = _Connection

    def __init__(self, endpoint: Endpoint) -> None:
        url = endpoint.url
        super().__init__(url.hostname or "", url.port, maxsize=_MAX_IDLE_CONNECTIONS, endpoint=endpoint)
