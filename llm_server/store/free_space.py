"""The floor of free disk. Files and snapshots stop at it, so that a Redis on that disk can go on writing."""

import errno
import shutil
from pathlib import Path

from llm_server.config import GIB, MIB, StorageConfig

DEFAULT_FLOOR_BYTES = GIB
DEFAULT_FLOOR_SHARE = 0.05  # of a disk on which that is less


class DiskFull(OSError):
    """A write was refused because it would pass the floor. The text is for the operator."""

    def __str__(self) -> str:
        return str(self.strerror)


def require_room(folder: Path, storage: StorageConfig, size: int = 0) -> None:
    """Raises DiskFull unless `size` more bytes fit in `folder`, which need not exist yet."""
    disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    floor = storage.min_free_bytes
    if floor is None:
        floor = min(DEFAULT_FLOOR_BYTES, int(disk.total * DEFAULT_FLOOR_SHARE))
    if disk.total and disk.free - size < floor:  # some network file systems report no size
        wanted = f", {size / MIB:,.1f} MiB is needed" if size else ""
        raise DiskFull(
            errno.ENOSPC,
            f"The disk of {folder} has {disk.free / MIB:,.1f} MiB free{wanted}, "
            f"and storage.min_free_bytes keeps {floor / MIB:,.1f} MiB free.",
        )
