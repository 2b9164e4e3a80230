"""Erasing the saved states that have expired, were deleted, or belong to no record."""

import itertools
import logging
import os
from contextlib import suppress
from pathlib import Path

import gevent

from llm_server.errors import EngineError
from llm_server.store.connection import StoreError
from llm_server.store.shelves import Shelf
from llm_server.store.states import expire_states, remove_files
from workers.health import Engine

log = logging.getLogger(__name__)

ROUND_SECONDS = 1
ORPHAN_ROUNDS = 60
ERASE_SECONDS = 30  # after which a file that is still there is tried again


def tidy_forever(engine: Engine) -> None:
    for number in itertools.count():
        if not engine.needed and engine.id not in engine.config.backends:
            return
        try:
            _tidy(engine, orphans=number % ORPHAN_ROUNDS == 0)
        except (StoreError, EngineError):
            pass  # others report these, and what is left stays listed for a later round
        except OSError as error:
            log.warning("could not remove a saved state: %s", error)
        gevent.sleep(ROUND_SECONDS)


def _tidy(engine: Engine, *, orphans: bool) -> None:
    settings, bounds = engine.settings, engine.config.prompt_cache
    expire_states(engine.store, bounds.ttl_seconds)
    if os.path.isdir(settings.state_dir):
        shelf = Shelf(engine.store, settings, bounds, settings.state_dir)
        for file in shelf.trash(ERASE_SECONDS):
            Path(shelf.folder, os.path.basename(file)).unlink(missing_ok=True)
            shelf.erased(file)
        if orphans:
            # A record comes before its file, so the folder is listed first.
            ours = {file for file in os.listdir(shelf.folder) if file.startswith(shelf.stem)}
            remove_files(shelf.folder, ours - shelf.files())
    if engine.slots and engine.current[1].saves_state:
        shelf = Shelf(engine.store, settings, bounds, "")
        shelf.reclaim_slots()
        if shelf.trash():
            _overwrite(engine, shelf)


def _overwrite(engine: Engine, shelf: Shelf) -> None:
    """The engine has no route that deletes a file, so an empty slot is saved over each."""
    backend = engine.current[0]
    with (
        suppress(TimeoutError),
        shelf.idle_slot(ERASE_SECONDS) as slot,
        gevent.Timeout(ERASE_SECONDS - 5, TimeoutError),
    ):
        if slot is not None:
            backend.erase_slot(slot)
            for file in shelf.trash(ERASE_SECONDS):
                if backend.save_state(slot, file).tokens:
                    return  # an embedding took the slot
                shelf.erased(file)
