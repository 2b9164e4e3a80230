"""Moving a snapshot between a job's slot and its file, with checks so that a bad file is never used.

The engine checks neither a file's bytes nor the weights that it was made with.
"""

import logging
import time
import zlib
from contextlib import suppress
from pathlib import Path

import gevent
from msgspec import structs

from llm_server.cache.snapshot_store import SnapshotStore
from llm_server.cache.snapshots import Snapshot
from llm_server.errors import EngineError
from llm_server.scheduler.leases import SlotCache
from llm_server.store.connection import StoreError
from llm_server.store.free_space import require_room
from workers.cost_model import CostModel
from workers.run import Run

log = logging.getLogger(__name__)

LATE_SECONDS = 5  # how long after it was given up a save may still be written
_BLOCK = 2**20


def restore(run: Run, snapshots: SnapshotStore, costs: CostModel, snapshot: Snapshot) -> bool:
    """Returns whether the slot now holds the snapshot. A file that fails is dropped."""
    started = time.monotonic()
    if snapshots.folder and _size_and_checksum(snapshots, snapshot) != (snapshot.bytes, snapshot.checksum):
        log.warning("the saved state %s is missing or damaged, so its prompt is read again", snapshot.file)
        snapshots.drop(snapshot)
        return False
    run.slot_cache = SlotCache()
    try:
        whole = run.backend.restore_state(run.lease.slot, snapshot.file) == snapshot.tokens
    except EngineError as error:
        if error.code != "engine_error":
            return False  # the engine failed, and the file may be sound
        whole = False
    if not whole:
        log.warning(
            "%s could not restore %s, so its prompt is read again", run.monitor.settings.root, snapshot.file
        )
        snapshots.drop(snapshot)
        return False
    costs.record_time("restore", time.monotonic() - started, snapshot.tokens)
    return snapshots.slot_holds(run.lease, snapshot)


def save(
    run: Run, snapshots: SnapshotStore, costs: CostModel, draft: Snapshot, expected: range, seconds: float
) -> None:
    """Save what the slot holds as `draft`, if it is `expected` many tokens and takes at most `seconds`."""
    if not _has_room(run, snapshots, snapshots.expected_bytes(draft.tokens)):
        return
    snapshot = snapshots.reserve(draft, run.lease)
    if snapshot is None:
        return
    written = None
    try:
        started = time.monotonic()
        if written := _write_within(seconds, run, snapshots, snapshot, expected):
            costs.record_time("save", time.monotonic() - started, written.tokens)
            snapshots.commit(written, run.lease)
    except EngineError as error:
        log.warning("could not save a state: %s", error.detail)
        if not error.down:
            costs.record_outcome(snapshot.exact, helped=False)
    finally:
        if not written:
            with suppress(StoreError):
                snapshots.drop(snapshot, LATE_SECONDS)


def _write_within(
    seconds: float, run: Run, snapshots: SnapshotStore, snapshot: Snapshot, expected: range
) -> Snapshot | None:
    with gevent.Timeout(seconds, False):  # False ends the block quietly
        return _write(run, snapshots, snapshot, expected)
    raise _failure(run, f"took over {seconds:.1f} s to write {snapshot.file}")


def _write(run: Run, snapshots: SnapshotStore, snapshot: Snapshot, expected: range) -> Snapshot | None:
    saved = run.backend.save_state(run.lease.slot, snapshot.file)
    # An unexpected size means another request's text, and a restarted engine may have other weights.
    if saved.tokens not in expected or not run.backend.check(run.info):
        return None
    size, checksum = (
        (_size_and_checksum(snapshots, snapshot) or (0, None)) if snapshots.folder else (saved.bytes, None)
    )
    if saved.bytes and snapshots.folder and checksum is None:
        root = run.monitor.settings.root
        log.warning(
            "%s does not save to its state_dir, %s, or its files cannot be read", root, snapshots.folder
        )
        snapshots.report_wrong_folder(snapshot.file)
        return None
    if not 0 < size == saved.bytes:
        raise _failure(run, f"did not write all of {snapshot.file}: is its disk full?")
    if not _has_room(run, snapshots, 0):  # it was larger than expected
        return None
    return structs.replace(snapshot, tokens=saved.tokens, bytes=size, checksum=checksum)


def _has_room(run: Run, snapshots: SnapshotStore, size: int) -> bool:
    """A disk that only the engine can reach is taken to have room."""
    try:
        if snapshots.folder:
            require_room(Path(snapshots.folder), run.monitor.config.storage, size)
    except OSError as error:
        log.warning("a prompt was not saved: %s", error)
        return False
    return True


def _failure(run: Run, what: str) -> EngineError:
    detail = f"{run.monitor.settings.root} {what}"
    return EngineError(502, "engine_error", "The model's engine failed.", detail=detail)


def _size_and_checksum(snapshots: SnapshotStore, snapshot: Snapshot) -> tuple[int, int] | None:
    """A file's size and checksum. It may be gigabytes, so a thread reads it while other streams go on."""
    measured: tuple[int, int] | None = gevent.get_hub().threadpool.apply(
        _read, (Path(snapshots.folder, snapshot.file),)
    )
    return measured


def _read(path: Path) -> tuple[int, int] | None:
    size = checksum = 0
    block = memoryview(bytearray(_BLOCK))
    try:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(block):
                size, checksum = size + count, zlib.crc32(block[:count], checksum)
    except OSError:
        return None
    return size, checksum
