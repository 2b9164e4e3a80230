"""The connections that carry one engine's generation streams. Every other call goes through session.py.

Streams use plain sockets and httptools. urllib3 takes more CPU for each request and each token
(benchmarks/engine_link.py), and cannot change its time limit between a stream's first token and the rest.
"""

import socket
import weakref
from functools import cached_property
from time import monotonic

from llm_server.backends.endpoint import MAX_IDLE_SECONDS, Endpoint
from llm_server.backends.response import IdleSockets, StreamResponse
from llm_server.errors import EngineError


class ConnectionPool:
    """Any number of greenlets or threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._idle: IdleSockets = []
        weakref.finalize(self, _close_all, self._idle)

    def post(self, path: str, body: bytes, read_timeout: float, *, keep_alive: bool = True) -> StreamResponse:
        """Send the JSON `body`, and return once the headers have come. The caller closes the response."""
        endpoint = self._endpoint
        request = b"POST %b HTTP/1.1\r\n%b%bContent-Length: %d\r\n\r\n%b" % (
            (endpoint.path_prefix + path).encode(),
            self._headers,
            b"" if keep_alive else b"Connection: close\r\n",
            len(body),
            body,
        )
        idle = self._idle if keep_alive else None
        pooled = self._take_idle() if keep_alive else None
        while True:
            response = StreamResponse(pooled or endpoint.connect(), endpoint.root, read_timeout, idle)
            try:
                response.start(request)
            except BaseException as error:
                response.close()
                cut_off = isinstance(error, EngineError) and error.code == "engine_cut_off"
                if not (pooled and cut_off and not response.received_any):
                    raise
                pooled = None  # The engine had closed the pooled connection, so try a new one.
            else:
                return response

    def close(self) -> None:
        _close_all(self._idle)

    @cached_property
    def _headers(self) -> bytes:
        headers = self._endpoint.headers | {"Content-Type": "application/json"}
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()

    def _take_idle(self) -> socket.socket | None:
        try:
            sock, last_used = self._idle.pop()
        except IndexError:
            return None
        if monotonic() - last_used < MAX_IDLE_SECONDS:
            return sock
        sock.close()
        self.close()  # The other idle sockets are older still.
        return None


def _close_all(idle: IdleSockets) -> None:
    while idle:
        idle.pop()[0].close()
