"""The user's cache folder, which all data folders share."""

import fcntl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_path(*names: str) -> Path:
    return platformdirs.user_cache_path("llm-server").joinpath(*names)


@contextmanager
def creation_lock(path: Path) -> Iterator[None]:
    """Lock against other processes that create `path`. The system releases the lock if this one dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process that is making {path}", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
