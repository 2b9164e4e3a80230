"""files_dir: a file for each stored file and a folder for each running batch, named by their ids."""

import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import gevent

from llm_server.store.connection import Store

T = TypeVar("T")

ORPHAN_SECONDS = 3600  # a file is written before its record, and machines' clocks may differ
_OURS = re.compile(r"(file-|batch_)[0-9a-f]{32}")


def in_thread(work: Callable[..., T], *args: Any) -> T:
    """Wait for the disk without holding up other users' streams."""

    def attempt() -> T | OSError:
        try:
            return work(*args)
        except OSError as error:  # gevent prints whatever a thread raises
            return error

    result: T | OSError = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(result, OSError):
        raise result
    return result


def create(path: Path) -> BinaryIO:
    """Open a new file that only the server's own user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def sync(file: BinaryIO) -> None:
    file.flush()
    in_thread(os.fsync, file.fileno())


def remove(folder: Path, ids: Sequence[str]) -> None:
    """What cannot be removed now is left for remove_orphans."""
    if paths := [folder / id for id in ids if _OURS.fullmatch(id)]:
        in_thread(_remove, paths)


def remove_orphans(store: Store, folder: Path) -> None:
    """Remove what a process left behind when it died, or what Redis has forgotten."""
    names, old = store.names, in_thread(_untouched, folder)
    for start in range(0, len(old), 500):
        some = old[start : start + 500]
        with store.redis.pipeline(transaction=False) as pipe:
            for id in some:
                if id.startswith("file"):
                    pipe.exists(names.file + id)
                else:
                    pipe.hexists(names.batch + id, "driver")
            remove(folder, [id for id, wanted in zip(some, pipe.execute(), strict=True) if not wanted])


def _untouched(folder: Path) -> list[str]:
    ids, before = [], time.time() - ORPHAN_SECONDS
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if _OURS.fullmatch(entry.name) and entry.stat().st_mtime < before:
                    ids.append(entry.name)
    return ids


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
