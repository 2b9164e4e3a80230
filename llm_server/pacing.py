"""Lets other users' streams run during long work on one prompt."""

import time


def give_way() -> None:
    # Under gevent, a sleep of 0 does not poll sockets or timers until some 50 of them have gone by.
    time.sleep(1e-6)
