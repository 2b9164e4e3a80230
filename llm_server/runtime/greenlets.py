"""Garbage collector settings and critical greenlets, for web processes and workers."""

import gc
import os
from collections.abc import Callable

import gevent

from llm_server.runtime.memory import start_trimming


def tune_gc() -> None:
    """Tune the garbage collector and the allocator for serving. Call it once, after start-up."""
    gevent.config.track_greenlet_tree = False
    gc.freeze()  # so that garbage collection skips start-up objects
    # Requests create few reference cycles, so frequent collections would mostly scan live objects.
    gc.set_threshold(10_000, 10, 25)
    start_trimming()


def spawn_vital(loop: Callable[[], None]) -> "gevent.Greenlet[..., None]":
    """Spawn a loop whose failure exits the process, so that it is restarted instead of serving nobody."""
    greenlet = gevent.spawn(loop)
    greenlet.link_exception(lambda _: os._exit(os.EX_SOFTWARE))  # gevent has printed the traceback
    return greenlet
