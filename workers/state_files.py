"""Moving a state between a job's slot and its file, so that no doubtful file is ever used.

The engine checks neither a file's bytes nor the weights that it was made with.
"""

import logging
import time
import zlib
from contextlib import suppress
from pathlib import Path

import gevent
from msgspec import structs

from llm_server.errors import EngineError
from llm_server.store.connection import StoreError
from llm_server.store.leases import Hold
from llm_server.store.shelves import Shelf
from llm_server.store.states import State
from workers.gains import Gains
from workers.run import Run

log = logging.getLogger(__name__)

LATE_SECONDS = 5  # how long after it was given up a save may still be written
_BLOCK = 2**20


def restore(run: Run, shelf: Shelf, gains: Gains, state: State) -> bool:
    """Returns whether the slot now holds the state. A file that fails is given up."""
    started = time.monotonic()
    if shelf.folder and _measure(shelf, state) != (state.bytes, state.checksum):
        log.warning("the saved state %s is missing or damaged, so its prompt is read again", state.file)
        shelf.drop(state)
        return False
    run.hold = Hold()
    try:
        whole = run.backend.restore_state(run.lease.slot, state.file) == state.tokens
    except EngineError as error:
        if error.code != "engine_error":
            return False  # the engine failed, and the file may be sound
        whole = False
    if not whole:
        log.warning(
            "%s could not restore %s, so its prompt is read again", run.engine.settings.root, state.file
        )
        shelf.drop(state)
        return False
    gains.timed("restore", time.monotonic() - started, state.tokens)
    return shelf.trusts(run.lease, state)


def save(run: Run, shelf: Shelf, gains: Gains, draft: State, expected: range, seconds: float) -> None:
    """Save what the slot holds as `draft`, if it is `expected` many tokens and takes at most `seconds`."""
    state = shelf.reserve(draft, run.lease)
    if state is None:
        return
    written = None
    try:
        started = time.monotonic()
        if written := _write_within(seconds, run, shelf, state, expected):
            gains.timed("save", time.monotonic() - started, written.tokens)
            shelf.commit(written, run.lease)
    except EngineError as error:
        log.warning("could not save a state: %s", error.detail)
        if not error.down:
            gains.ended(state.exact, helped=False)
    finally:
        if not written:
            with suppress(StoreError):
                shelf.drop(state, LATE_SECONDS)


def _write_within(seconds: float, run: Run, shelf: Shelf, state: State, expected: range) -> State | None:
    with gevent.Timeout(seconds, False):  # type: ignore[arg-type]  # False ends the block quietly
        return _write(run, shelf, state, expected)
    raise _failure(run, f"took over {seconds:.1f} s to write {state.file}")


def _write(run: Run, shelf: Shelf, state: State, expected: range) -> State | None:
    saved = run.backend.save_state(run.lease.slot, state.file)
    # Another size is another's text, and an engine that has restarted may have other weights.
    if saved.tokens not in expected or not run.backend.check(run.info):
        return None
    size, checksum = (_measure(shelf, state) or (0, None)) if shelf.folder else (saved.bytes, None)
    if saved.bytes and shelf.folder and checksum is None:
        root = run.engine.settings.root
        log.warning("%s does not save to its state_dir, %s, or its files cannot be read", root, shelf.folder)
        shelf.doubt(state.file)
        return None
    if not 0 < size == saved.bytes:
        raise _failure(run, f"did not write all of {state.file}: is its disk full?")
    return structs.replace(state, tokens=saved.tokens, bytes=size, checksum=checksum)


def _failure(run: Run, what: str) -> EngineError:
    detail = f"{run.engine.settings.root} {what}"
    return EngineError(502, "engine_error", "The model's engine failed.", detail=detail)


def _measure(shelf: Shelf, state: State) -> tuple[int, int] | None:
    """A file's size and checksum. It may be gigabytes, so a thread reads it while other streams go on."""
    measured: tuple[int, int] | None = gevent.get_hub().threadpool.apply(
        _read, (Path(shelf.folder, state.file),)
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
