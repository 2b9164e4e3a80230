"""files_dir: stored files, running batches' folders and audio to transcribe, each named by an id."""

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
_ID = re.compile(r"(file-|batch_|audio-)[0-9a-f]{32}")


def in_thread(work: Callable[..., T], *args: Any) -> T:
    """Run blocking disk I/O in a thread, so that other users' streams go on."""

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
    if paths := [folder / id for id in ids if _ID.fullmatch(id)]:
        in_thread(_remove, paths)


def remove_orphans(store: Store, folder: Path) -> None:
    """Remove files that have no record: a process died, or Redis lost its data."""
    old = in_thread(_old_ids, folder)
    remove(folder, [id for id in old if id.startswith("audio")])  # its request would have kept it fresh
    remove_unwanted(store, folder, [id for id in old if not id.startswith("audio")])


def remove_unwanted(store: Store, folder: Path, ids: Sequence[str]) -> None:
    """Of these files and batches' folders, remove each file that has no record and each ended batch's."""
    names = store.names
    for start in range(0, len(ids), 500):
        page = ids[start : start + 500]
        with store.redis.pipeline(transaction=False) as pipe:
            for id in page:
                if id.startswith("file"):
                    pipe.exists(names.file + id)
                else:
                    pipe.hexists(names.batch + id, "driver")
            remove(folder, [id for id, wanted in zip(page, pipe.execute(), strict=True) if not wanted])


def _old_ids(folder: Path) -> list[str]:
    ids, before = [], time.time() - ORPHAN_SECONDS
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if _ID.fullmatch(entry.name) and entry.stat().st_mtime < before:
                    ids.append(entry.name)
    return ids


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
