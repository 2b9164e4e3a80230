"""The backup's format: a ZIP file, whose checksums reveal damage. It holds:

manifest.json   a Manifest
keys.msgpack    Pieces in MessagePack, each after its length in four big-endian bytes
files/PATH      the bytes of a stored file, or of a running batch, as in files_dir
"""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import msgspec
from msgspec import Struct

from llm_server.config import MIB
from llm_server.errors import SetupError

VERSION = 1
MANIFEST, KEYS, FILES = "manifest.json", "keys.msgpack", "files/"
MAX_PIECE_BYTES = 1024 * MIB  # twice Redis's largest value

_FILE_PATH = re.compile(r"files/(file-[0-9a-f]{32}|batch_[0-9a-f]{32}/\w+\.\w+)")


def may_hold(path: str) -> bool:
    """Whether this path in files_dir is one of ours, and not such as NFS or an editor leaves there."""
    return bool(_FILE_PATH.fullmatch(FILES + path))


class _Versioned(Struct):
    llm_server_backup: int


class Manifest(_Versioned):
    created: int  # Unix time
    keys: int = 0
    key_bytes: int = 0
    files: int = 0
    file_bytes: int = 0


class Piece(Struct, array_like=True):
    """A key's value, or the next part of it. A hash's items are field, value, field, value, and so on."""

    key: bytes  # without redis_prefix
    type: Literal["string", "hash", "list", "set", "zset"]
    first: bool
    expires_ms: int  # Unix time; 0 is never
    items: list[bytes]
    scores: list[float]  # of a sorted set's items


def encode(piece: Piece) -> bytes:
    data = msgspec.msgpack.encode(piece)
    return len(data).to_bytes(4) + data


class Archive:
    """A backup that is open for reading."""

    def __init__(self, zip: zipfile.ZipFile) -> None:
        self._zip = zip
        with zip.open(MANIFEST) as member:
            text = member.read(MIB)
        if (version := msgspec.json.decode(text, type=_Versioned).llm_server_backup) > VERSION:
            raise SetupError(
                f"{zip.filename} has format {version}, and this release reads up to {VERSION}. "
                "Restore it with a newer llm-server."
            )
        self.manifest = msgspec.json.decode(text, type=Manifest)

    def pieces(self) -> Iterator[Piece]:
        with self._zip.open(KEYS) as member:
            while head := member.read(4):
                if (length := int.from_bytes(head)) > MAX_PIECE_BYTES:
                    raise ValueError("a value is too long")
                yield msgspec.msgpack.decode(member.read(length), type=Piece)

    def files(self) -> Iterator[tuple[str, IO[bytes]]]:
        """Each one's path in files_dir, and its bytes."""
        for name in self._zip.namelist():
            if name not in (MANIFEST, KEYS):
                if not _FILE_PATH.fullmatch(name):
                    raise ValueError(f"{name[:100]!r} does not belong in it")
                with self._zip.open(name) as member:
                    yield name.removeprefix(FILES), member

    def verify(self) -> None:
        """Read it all, since zipfile compares a checksum only at the end of a member."""
        found = Manifest(self.manifest.llm_server_backup, self.manifest.created)
        for piece in self.pieces():
            found.keys += piece.first
            found.key_bytes += sum(map(len, piece.items))
        for _, member in self.files():
            found.files += 1
            while chunk := member.read(MIB):
                found.file_bytes += len(chunk)
        if found != self.manifest:
            raise ValueError("it does not hold what its manifest lists")


@contextmanager
def open_verified(path: Path) -> Iterator[Archive]:
    with path.open("rb") as file:
        try:
            archive = Archive(zipfile.ZipFile(file))
            archive.verify()
        # zipfile raises any of these, depending on which byte is wrong.
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            ValueError,
            RuntimeError,
            OSError,
        ) as error:
            raise SetupError(f"{path} is cut short, damaged or not a backup of llm-server: {error}") from None
        yield archive
