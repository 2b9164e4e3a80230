"""Lets other users' streams run during long work on one request."""

import time
from collections import deque

from gevent.event import Event

LONG_STEP_BYTES = 500_000  # one pass over so many takes about a millisecond
# A token takes several turns of the event loop to get from Redis to its client. They all fit in this.
BETWEEN_TURNS_SECONDS = 0.002

_turns: deque[Event] = deque()


def yield_to_loop() -> None:
    # Not sleep(0): gevent polls sockets and timers only after about 50 of those.
    time.sleep(1e-6)


def take_turn() -> None:
    """Yield before a long step. Callers go on one at a time, in order, and sockets are served between them.

    With `yield_to_loop` alone, a stream would wait for one step of every large request under way.
    """
    turn = Event()
    _turns.append(turn)
    try:
        if _turns[0] is not turn:
            turn.wait()
        time.sleep(BETWEEN_TURNS_SECONDS)
    finally:
        _turns.remove(turn)
        if _turns:
            _turns[0].set()


def before_pass_over(size: int) -> None:
    """Take a turn if the next step, which reads `size` bytes without yielding, is a long one."""
    if size > LONG_STEP_BYTES:
        take_turn()
