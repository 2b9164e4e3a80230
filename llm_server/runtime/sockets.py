"""Socket waits and writes that cost less than gevent's own."""

import socket
from math import inf
from time import monotonic
from typing import Any

import gevent


def send_all(sock: socket.socket, data: bytes) -> None:
    """The socket's timeout applies to each write, where sendall would apply it to all of them together."""
    sent = sock.send(data) if data else 0
    while sent < len(data):
        sent += sock.send(memoryview(data)[sent:])


class Watch:
    """Waits for a socket to become readable, with one timer shared by many waits.

    A socket timeout would cost a failed read and a new timer for every token. Here, a timer that fires
    before the current deadline is simply set again.
    """

    def __init__(self, descriptor: int) -> None:
        self._hub: Any = gevent.get_hub()
        self._readable = self._hub.loop.io(descriptor, 1)
        self._alarm: Any = None
        self._alarm_at = inf
        self._deadline = inf
        self._waiting: Any = None

    def wait(self, deadline: float) -> None:
        """Return when there is something to read, or raise TimeoutError."""
        self._deadline = deadline
        if deadline < self._alarm_at:
            self._set_alarm()
        self._waiting = gevent.getcurrent()
        try:
            self._hub.wait(self._readable)
        finally:
            self._waiting = None

    def close(self) -> None:
        self._readable.close()
        self._clear_alarm()

    def _set_alarm(self) -> None:
        self._clear_alarm()
        self._alarm_at = self._deadline
        # The lowest priority lets data that came during a stall of the process be seen first.
        self._alarm = self._hub.loop.timer(max(self._deadline - monotonic(), 0.001), priority=-2)
        self._alarm.start(self._ring)

    def _clear_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.close()
        self._alarm, self._alarm_at = None, inf

    def _ring(self) -> None:
        self._clear_alarm()
        if self._waiting is None:
            return
        if monotonic() < self._deadline:
            self._set_alarm()
        else:
            self._waiting.throw(TimeoutError())
