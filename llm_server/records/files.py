"""Uploaded files and batch results: their records. Their bytes are in files_dir."""

from pathlib import Path

import msgspec
from msgspec import Struct

from llm_server.config import Config
from llm_server.errors import GatewayError, not_found
from llm_server.records.base import NewRecord, PutOutcome, Quota, RecordLease, Records
from llm_server.store.connection import Store
from llm_server.store.free_space import require_room

UPLOAD_SECONDS = 3600  # how long an abandoned upload counts against the quota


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
        self._storage = config.storage

    def path(self, id: str) -> Path:
        return self._server.files_path / id

    def require_room(self, size: int = 0) -> None:
        """Raises DiskFull unless files_dir has room for `size` more bytes."""
        require_room(self._server.files_path, self._storage, size)

    def reserve(self, account: str, id: str, size: int) -> None:
        """Reserve quota for an upload under way, so that concurrent uploads cannot exceed it together."""
        self._raise_if_over_quota(
            self.put(NewRecord(id, account, size, self._quota, UPLOAD_SECONDS, hidden=True))
        )

    def publish(
        self, account: str, file: FileRecord, seconds: float, batch: RecordLease | None = None
    ) -> None:
        """Make a file visible. A `batch`'s results may exceed the quota, since the work has been done."""
        new = NewRecord(
            file.id,
            account,
            file.bytes,
            self._quota,
            seconds,
            may_exceed_quota=bool(batch),
            required_lease=batch,
        )
        self._raise_if_over_quota(self.put(new, record=msgspec.json.encode(file)))

    def find(self, account: str, id: str, param: str | None = None) -> FileRecord:
        row = self.get(account, id, "record")
        if row is None:
            raise missing_file(id, param)
        return msgspec.json.decode(row[0], type=FileRecord)

    def _raise_if_over_quota(self, outcome: PutOutcome) -> None:
        if outcome == "too_many_records":
            raise over_quota(f"max_files is {self._quota.count}")
        if outcome == "too_many_bytes":
            raise over_quota(f"max_file_bytes is {self._quota.bytes}")


def missing_file(id: str, param: str | None) -> GatewayError:
    return not_found(f"The file {id[:100]!r}", param)


def over_quota(limit: str) -> GatewayError:
    message = f"This account's files would pass its quota: {limit}. Delete some first."
    return GatewayError(413, "storage_quota_exceeded", message)
