"""Waiting for sockets and writing to them under gevent, at less cost than its own ways."""

import socket
from math import inf
from time import monotonic
from typing import Any

import gevent


def send_all(sock: socket.socket, data: bytes) -> None:
    # gevent's sendall asks the system for the size of its buffer each time.
    if data and (sent := sock.send(data)) < len(data):
        sock.sendall(memoryview(data)[sent:])


class Watch:
    """A socket's own time limit tries a read that fails, then makes and cancels a timer, for every token.

    Here one alarm serves many waits: when it rings early, it is set again for the deadline of the moment.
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
