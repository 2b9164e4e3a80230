"""Gives the memory that large requests have freed back to the system."""

import ctypes

import gevent

_TRIM_SECONDS = 1


def start_trimming() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse until it is asked. Other C libraries do not."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        gevent.get_hub().loop.timer(_TRIM_SECONDS, _TRIM_SECONDS, ref=False).start(trim, ctypes.c_size_t(0))
