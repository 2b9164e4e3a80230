"""Uploaded files and batch results: their records. Their bytes are in files_dir."""

from pathlib import Path

import msgspec
from msgspec import Struct

from llm_server.config import Config
from llm_server.errors import GatewayError, not_found
from llm_server.store.connection import Store
from llm_server.store.records import Lease, Placing, Quota, Records

UPLOAD_SECONDS = 3600  # how long the room of an upload that has gone silent stays taken


class FileRecord(Struct, frozen=True):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str


class Files(Records):
    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(store, config, "file")
        self._quota = Quota(config.storage.max_files, config.storage.max_file_bytes)

    def path(self, id: str) -> Path:
        return self._server.files_path / id

    def reserve(self, account: str, id: str, size: int) -> None:
        """Take room for an upload under way, so that many at once cannot pass the quota together."""
        self._check(self.put(Placing(id, account, size, self._quota, UPLOAD_SECONDS, hidden=True)))

    def publish(self, account: str, file: FileRecord, seconds: float, batch: Lease | None = None) -> None:
        """The results of a batch are never refused: the work has been done."""
        placing = Placing(file.id, account, file.bytes, self._quota, seconds, forced=bool(batch), under=batch)
        self._check(self.put(placing, record=msgspec.json.encode(file)))

    def find(self, account: str, id: str, param: str | None = None) -> FileRecord:
        row = self.get(account, id, "record")
        if row is None:
            raise missing_file(id, param)
        return msgspec.json.decode(row[0], type=FileRecord)

    def _check(self, outcome: str) -> None:
        if outcome == "count":
            raise over_quota(f"max_files is {self._quota.count}")
        if outcome == "bytes":
            raise over_quota(f"max_file_bytes is {self._quota.bytes}")


def missing_file(id: str, param: str | None) -> GatewayError:
    return not_found(f"The file {id[:100]!r}", param)


def over_quota(limit: str) -> GatewayError:
    message = f"This account's files would pass its quota: {limit}. Delete some first."
    return GatewayError(413, "storage_quota_exceeded", message)
