"""KV snapshots across all engines: their record, the space that they take, and erasing them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from llm_server.store.connection import Store
from llm_server.store.scripts import Script

VERSION = 1  # part of each engine's identity, so a snapshot in another format is never found
ANY_SCOPE = "*"  # of a snapshot that holds a document cache and nothing else, and so serves all its readers

_FILE_NAME = re.compile(r"llm-[0-9a-f]{8}-[0-9a-f-]+\.state")


class Snapshot(Struct, frozen=True):
    """The record of a file that holds one slot's KV cache."""

    identity: str  # of the weights, and of the engine's format for snapshots
    scope: str  # in which it may be restored, or ANY_SCOPE
    account: str
    document: str  # the id of the document cache that it begins with, if any
    digests: tuple[str, ...]  # of the prefixes that it holds, shortest first
    exact: bool  # it ends with the last of them; otherwise it is a whole prompt and its reply
    nonce: str  # tells it from earlier and later snapshots with the same file name
    tokens: int
    made: int  # in milliseconds
    file: str = ""
    bytes: int = 0
    checksum: int | None = None  # CRC-32, if the gateway can reach the file
    unproven: bool = False  # when it was saved, nothing showed that its prompt would come back


class SavedSizes(Struct, frozen=True):
    prompts: int
    prompt_bytes: int
    documents: int
    document_bytes: int


class _FileInFolder(Struct):
    folder: str
    file: str


class _Dropped(Struct):
    files: tuple[_FileInFolder, ...] = ()


_ERASE = Script("cache/lua/erase_snapshots.lua", _Dropped)
_EXPIRE = Script("cache/lua/expire_snapshots.lua", _Dropped)

decode_snapshot = msgspec.json.Decoder(Snapshot).decode


def saved_sizes(store: Store) -> SavedSizes:
    names, redis = store.names, store.redis
    snapshots = [
        decode_snapshot(record)
        for store_id in redis.hkeys(names.snapshot_folders)
        for record in redis.hvals(names.snapshots + store_id.decode())
    ]
    prompts = [snapshot.bytes for snapshot in snapshots if not snapshot.document]
    documents = [snapshot.bytes for snapshot in snapshots if snapshot.document]
    return SavedSizes(len(prompts), sum(prompts), len(documents), sum(documents))


def clear_snapshots(store: Store, account: str = "", *, documents: bool | None = None) -> int:
    """Erase the snapshots of one account or of all, and return how many.

    `documents`: True takes only those of document caches, and False only the others.
    """
    dropped = store.call(
        _ERASE, document="", account=account, prompts=documents is not True, documents=documents is not False
    )
    _remove(dropped)
    return len(dropped.files)


def erase_document_snapshots(store: Store, document: str) -> None:
    _remove(store.call(_ERASE, document=document, account="", prompts=False, documents=True))


def expire_snapshots(store: Store, ttl_seconds: float) -> None:
    _remove(store.call(_EXPIRE, ttl_ms=round(ttl_seconds * 1000)))


def remove_files(folder: str, files: Iterable[str]) -> None:
    """Remove those that this machine can reach. All stay in the trash until a worker has erased them."""
    for file in files:
        if folder and _FILE_NAME.fullmatch(file):
            with suppress(OSError):
                Path(folder, file).unlink()


def _remove(dropped: _Dropped) -> None:
    for each in dropped.files:
        remove_files(each.folder, [each.file])
