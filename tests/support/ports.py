"""Ports for the servers that tests start."""

import fcntl
import functools
import itertools
import os
import socket
import tempfile
from contextlib import suppress

# Below the range from which the system gives ports to outgoing connections and to `bind` on port 0.
_PORTS = range(12_000, 32_000)
_next_index = itertools.count(os.getpid() * 997)


@functools.cache
def _claims():
    """A file in which a process locks the byte of each port that it has taken, until it exits."""
    path = os.path.join(tempfile.gettempdir(), f"llm-server-test-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def free_port():
    """A port that nothing listens on, and that no other test is given, even while its server is down."""
    for _ in _PORTS:
        port = _PORTS[next(_next_index) % len(_PORTS)]
        with suppress(OSError), socket.socket() as probe:
            fcntl.lockf(_claims(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"No port is free in {_PORTS}")
