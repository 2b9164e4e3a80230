"""gunicorn's reply, written in fewer system calls, which are most of what a streamed token costs."""

import errno

from gunicorn.http import wsgi


class Response(wsgi.Response):  # type: ignore[misc]
    """The head leaves with the first of the body."""

    headers_sent: bool
    _head = b""

    def send_headers(self) -> None:
        if not self.headers_sent:
            lines = [
                *self.default_headers(),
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
