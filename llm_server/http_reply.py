"""gunicorn's reply, written in fewer system calls, which are most of what a streamed token costs."""

import errno
import functools
import time

from gunicorn.http import wsgi
from gunicorn.util import http_date

_date = functools.lru_cache(maxsize=1)(http_date)


class Response(wsgi.Response):  # type: ignore[misc]
    """The head leaves with the first of the body."""

    headers_sent: bool
    _head = b""

    def send_headers(self) -> None:
        if not self.headers_sent:
            major, minor = self.req.version
            lines = [
                f"HTTP/{major}.{minor} {self.status}\r\nDate: {_date(int(time.time()))}\r\n",
                "Connection: close\r\n" if self.should_close() else "Connection: keep-alive\r\n",
                "Transfer-Encoding: chunked\r\n" if self.chunked else "",
                *[f"{name}: {value}\r\n" for name, value in self.headers],
                "\r\n",
            ]
            self._head, self.headers_sent = "".join(lines).encode("latin-1"), True

    def write(self, arg: bytes) -> None:
        super().write(arg)
        if self._head:
            self._send(b"")

    def close(self) -> None:
        self.send_headers()
        self._send(b"0\r\n\r\n" if self.chunked else b"")

    def can_sendfile(self) -> bool:
        return False

    def _emit_body(self, data: bytes) -> None:
        self._send(b"%X\r\n%b\r\n" % (len(data), data) if self.chunked else data)

    def _send(self, data: bytes) -> None:
        data, self._head = self._head + data, b""
        try:
            # gevent's sendall asks the system for the size of its buffer each time.
            if data and (sent := self.sock.send(data)) < len(data):
                self.sock.sendall(memoryview(data)[sent:])
        except TimeoutError:
            # To gunicorn that is a client that has gone, and no cause for a traceback.
            raise BrokenPipeError(errno.EPIPE, "the client stopped reading") from None
