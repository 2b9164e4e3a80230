"""Making a backup in small reads, between which Redis serves everyone else."""

import os
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from llm_server.backup import archive
from llm_server.backup.archive import Manifest, Piece
from llm_server.backup.contents import pages_of, stored_names
from llm_server.config import MIB, Config
from llm_server.errors import SetupError
from llm_server.store.connection import Store, StoreError
from llm_server.store.free_space import require_room
from llm_server.usage.aggregation import aggregate

ITEMS_PER_READ = 200  # more than a record has fields, so that a record is read in one step


def write_backup(store: Store, config: Config, path: Path) -> tuple[Manifest, list[str]]:
    """Also returns the ids of stored files whose bytes are not in files_dir."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise SetupError(f"{path} must be a plain file, in a folder that exists.")
    with suppress(StoreError):  # a Redis that cannot write can still be read
        aggregate(store)
    descriptor, draft = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)  # with mode 0600
    try:
        with open(descriptor, "wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip:
                writer = _Writer(store, config, zip, path.parent)
                writer.write()
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return writer.manifest, writer.missing


class _Writer:
    def __init__(self, store: Store, config: Config, zip: zipfile.ZipFile, folder: Path) -> None:
        self._store = store
        self._config = config
        self._zip = zip
        self._folder = folder
        self._prefix = config.server.redis_prefix.encode()
        self._files: set[str] = set()  # ids; ZIP keeps a list of its members in memory anyway
        self._batches: set[str] = set()
        self.manifest = Manifest(archive.VERSION, int(time.time()))
        self.missing: list[str] = []

    def write(self) -> None:
        with self._zip.open(archive.KEYS, "w", force_zip64=True) as member:
            for name in stored_names(self._store.names):
                for keys in pages_of(self._store, name):
                    for piece in self._pieces(keys):
                        self._note(piece)
                        self._put(member, archive.encode(piece))
        if not self.manifest.keys:  # rather than replace a good backup by an empty one
            raise SetupError("Nothing is stored here. Check --data-dir, or redis_url and redis_prefix.")
        # A running batch only appends to its files, so they now hold all that its record counts.
        root = self._config.server.files_path
        for id in sorted(self._batches):
            with suppress(FileNotFoundError):  # it has ended since, and after a restore it starts again
                for name in os.listdir(root / id):
                    if archive.may_hold(f"{id}/{name}") and not name.endswith(".draft"):
                        self._copy(f"{id}/{name}")
        for id in sorted(self._files):
            if not self._copy(id) and self._store.redis.exists(self._store.names.file + id):
                self.missing.append(id)
        self._zip.writestr(archive.MANIFEST, msgspec.json.encode(self.manifest))

    def _pieces(self, keys: list[bytes]) -> Iterator[Piece]:
        with self._store.redis.pipeline(transaction=False) as pipe:
            for key in keys:
                pipe.type(key).pexpiretime(key)
            replies = pipe.execute()
        for key, kind, expires in zip(keys, replies[::2], replies[1::2], strict=True):
            parts = filter(lambda part: part[0], _parts(self._store.redis, key, kind.decode()))
            for number, (items, scores) in enumerate(parts):
                yield Piece(
                    key.removeprefix(self._prefix), kind.decode(), not number, max(expires, 0), items, scores
                )

    def _note(self, piece: Piece) -> None:
        self.manifest.keys += piece.first
        self.manifest.key_bytes += sum(map(len, piece.items))
        key, names, fields = (self._prefix + piece.key).decode(), self._store.names, piece.items[::2]
        if key.startswith(names.file) and b"record" in fields:  # an upload under way has none
            self._files.add(key.removeprefix(names.file))
        elif key.startswith(names.batch) and b"driver" in fields:
            self._batches.add(key.removeprefix(names.batch))

    def _copy(self, name: str) -> bool:
        try:
            source = (self._config.server.files_path / name).open("rb")
        except FileNotFoundError:
            return False
        with source, self._zip.open(archive.FILES + name, "w", force_zip64=True) as member:
            while chunk := source.read(MIB):
                self._put(member, chunk)
                self.manifest.file_bytes += len(chunk)
        self.manifest.files += 1
        return True

    def _put(self, member: IO[bytes], data: bytes) -> None:
        require_room(self._folder, self._config.storage, len(data))
        member.write(data)


def _parts(redis: Any, key: bytes, kind: str) -> Iterator[tuple[list[bytes], list[float]]]:
    """A value's items and scores, a few at a time. Nothing, if the key has been deleted."""
    if kind == "string":
        if (value := redis.get(key)) is not None:
            yield [value], []
    elif kind == "list":
        for start in range(0, redis.llen(key), ITEMS_PER_READ):
            yield redis.lrange(key, start, start + ITEMS_PER_READ - 1), []
    elif kind != "none":
        scan, cursor = {"hash": redis.hscan, "set": redis.sscan, "zset": redis.zscan}[kind], None
        while cursor != 0:
            cursor, found = scan(key, cursor or 0, count=ITEMS_PER_READ)
            if kind == "hash":
                yield [item for pair in found.items() for item in pair], []
            elif kind == "zset":
                yield [member for member, _ in found], [score for _, score in found]
            else:
                yield found, []
