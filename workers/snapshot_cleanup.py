"""Erasing the snapshots that have expired, were deleted, or belong to no record."""

import itertools
import logging
import os
from contextlib import suppress
from pathlib import Path

import gevent

from llm_server.cache.snapshot_store import SnapshotStore
from llm_server.cache.snapshots import expire_snapshots, remove_files
from llm_server.errors import EngineError
from llm_server.scheduler.loans import borrow_idle_slot, reclaim_slots
from llm_server.store.connection import StoreError
from workers.health import BackendMonitor

log = logging.getLogger(__name__)

ROUND_SECONDS = 1
ORPHAN_ROUNDS = 60
ERASE_SECONDS = 30  # after which a file that is still there is tried again


def clean_up_forever(monitor: BackendMonitor) -> None:
    for number in itertools.count():
        if not monitor.needed and monitor.id not in monitor.config.backends:
            return
        try:
            _clean_up(monitor, orphans=number % ORPHAN_ROUNDS == 0)
        except (StoreError, EngineError):
            pass  # health checks report these; the files stay in the trash for a later round
        except OSError as error:
            log.warning("could not remove a saved state: %s", error)
        gevent.sleep(ROUND_SECONDS)


def _clean_up(monitor: BackendMonitor, *, orphans: bool) -> None:
    settings, bounds = monitor.settings, monitor.config.prompt_cache
    expire_snapshots(monitor.store, bounds.ttl_seconds)
    if os.path.isdir(settings.state_dir):
        snapshots = SnapshotStore(monitor.store, settings, bounds, settings.state_dir)
        for file in snapshots.collect_trash(ERASE_SECONDS):
            Path(snapshots.folder, os.path.basename(file)).unlink(missing_ok=True)
            snapshots.mark_erased(file)
        if orphans:
            # List the folder before the records: a file that is saved in between then has its record.
            ours = {file for file in os.listdir(snapshots.folder) if file.startswith(snapshots.file_prefix)}
            remove_files(snapshots.folder, ours - snapshots.files())
    if monitor.slots and monitor.current[1].saves_state:
        snapshots = SnapshotStore(monitor.store, settings, bounds, "")
        reclaim_slots(monitor.store, monitor.id)
        if snapshots.collect_trash():
            _overwrite(monitor, snapshots)


def _overwrite(monitor: BackendMonitor, snapshots: SnapshotStore) -> None:
    """The engine has no route that deletes a file, so an empty slot is saved over each."""
    backend = monitor.current[0]
    with (
        suppress(TimeoutError),
        borrow_idle_slot(monitor.store, monitor.id, ERASE_SECONDS) as slot,
        gevent.Timeout(ERASE_SECONDS - 5, TimeoutError),
    ):
        if slot is not None:
            backend.erase_slot(slot)
            for file in snapshots.collect_trash(ERASE_SECONDS):
                if backend.save_state(slot, file).tokens:
                    return  # an embedding took the slot
                snapshots.mark_erased(file)
