"""What can be learnt of an audio file without decoding it."""

import hashlib
import re
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct
from tinytag import TinyTag, TinyTagException

_ASSUMED_KBPS = 64  # for a file whose headers give no length, such as a browser's WebM
_LOWEST_KBPS = 6  # of any speech codec in use


class Recording(Struct, frozen=True):
    sha256: str
    size: int
    suffix: str
    seconds: float


def examine(path: Path, filename: str) -> Recording:
    """It reads the whole file, so call it in a thread. `filename` is the client's."""
    suffix = re.search(r"\.[a-z0-9]{1,5}\Z", filename.lower())
    with path.open("rb") as file:
        digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        file.seek(0)
        return Recording(digest, size, suffix[0] if suffix else "", _seconds(file, size))


def _seconds(file: BinaryIO, size: int) -> float:
    try:
        tag = TinyTag.get(file_obj=file, tags=False)
    except TinyTagException:
        tag = TinyTag()
    by_size = size * 8 / 1000 / max(tag.bitrate or _ASSUMED_KBPS, _LOWEST_KBPS)
    # A recorder that writes to a pipe cannot go back to its header, and leaves 0 or the largest length there.
    if not tag.duration or tag.duration < 0 or (tag.bitrate and tag.duration > 2 * by_size):
        return by_size
    return tag.duration
