"""Greenlets that a process cannot do without."""

import os
from collections.abc import Callable

import gevent


def spawn_vital(loop: Callable[[], None]) -> "gevent.Greenlet[..., None]":
    """If it fails, the process ends and is restarted, rather than look alive and serve nobody."""
    greenlet = gevent.spawn(loop)
    greenlet.link_exception(lambda _: os._exit(os.EX_SOFTWARE))  # gevent has printed the traceback
    return greenlet
