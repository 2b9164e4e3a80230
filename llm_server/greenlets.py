"""What a web process and a worker both ask of gevent."""

import gc
import os
from collections.abc import Callable

import gevent


def settle_in() -> None:
    """Call once all is loaded. That stays, so the collector need not go through it again and again."""
    gevent.config.track_greenlet_tree = False
    gc.freeze()
    # Requests leave next to no cycles. With the usual thresholds, the collector mostly walks living ones.
    gc.set_threshold(10_000, 10, 25)


def spawn_vital(loop: Callable[[], None]) -> "gevent.Greenlet[..., None]":
    """If it fails, the process ends and is restarted, rather than look alive and serve nobody."""
    greenlet = gevent.spawn(loop)
    greenlet.link_exception(lambda _: os._exit(os.EX_SOFTWARE))  # gevent has printed the traceback
    return greenlet
