"""Batches. A driver saves all its progress in one write, so whatever Redis has kept is consistent."""

import time
from collections.abc import Sequence

import msgspec
from msgspec import Struct, field

from llm_server.config import Config
from llm_server.errors import GatewayError, not_found
from llm_server.records.base import NewRecord, Quota, RecordLease, Records
from llm_server.records.files import missing_file
from llm_server.store.connection import Store


class Problem(Struct, frozen=True):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Progress(Struct):
    """Lines start in the order of the plan. All before `next` are answered, except those in `open`."""

    next: int = 0
    open: list[int] = field(default_factory=list)
    # For "output" and "error": each driver's own file, and how many of its bytes count.
    segments: dict[str, dict[str, int]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the ids that the results are to have
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    ending: str = ""  # why the lines were not all run

    @property
    def size(self) -> int:
        return sum(sum(lengths.values()) for lengths in self.segments.values())


class BatchRecord(Struct):
    id: str
    account: str
    endpoint: str
    input_file_id: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    output_seconds: float
    status: str = "validating"
    times: dict[str, int] = field(default_factory=dict)  # status -> when it began
    model: str | None = None
    total: int = 0
    plan: str = ""  # the file in its folder that gives the order of its lines
    problems: list[Problem] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)

    def become(self, status: str) -> None:
        self.status = status
        self.times.setdefault(status, int(time.time()))


class BatchSummary(Struct, frozen=True):
    """What an operator sees of a batch, which is nothing that its owner wrote."""

    id: str
    account: str
    endpoint: str
    status: str
    created_at: int
    total: int
    completed: int
    failed: int

    @classmethod
    def of(cls, batch: BatchRecord) -> "BatchSummary":
        counts = batch.total, batch.progress.completed, batch.progress.failed
        return cls(batch.id, batch.account, batch.endpoint, batch.status, batch.created_at, *counts)


class Batches(Records):
    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(store, config, "batch")
        storage = config.storage
        self._quota = Quota(storage.max_files, storage.max_file_bytes, storage.max_active_batches)
        self._ttl_seconds = storage.file_ttl_seconds

    def create(self, batch: BatchRecord) -> RecordLease:
        """The input file is kept while the batch runs, even if it is deleted or expires."""
        lease, quota = RecordLease(batch.id), self._quota
        new = NewRecord(
            batch.id,
            batch.account,
            0,
            quota,
            parent=batch.input_file_id,
            lease_token=lease.token,
            may_exceed_quota=True,
        )
        outcome = self.put(new, record=msgspec.json.encode(batch))
        if outcome == "parent_missing":
            raise missing_file(batch.input_file_id, "input_file_id")
        if outcome == "too_many_active":
            message = f"This account has too many unfinished batches: max_active_batches is {quota.active}."
            raise GatewayError(429, "rate_limit_exceeded", message, retry_after=30)
        if outcome == "stored_over_quota":
            self.drop_oldest(batch.account, batch.id, quota.count)
        return lease

    def find(self, account: str, id: str) -> BatchRecord:
        row = self.get(account, id, "record", "cancel")
        if row is None:
            raise not_found(f"The batch {id[:100]!r}")
        return batch_of(*row)

    def active_ids(self, account: str = "") -> list[str]:
        """The unfinished batches of one account or of all, oldest first."""
        redis, names = self.store.redis, self.store.names
        sets = [names.batches_active, *([names.batches + account] if account else [])]
        return sorted(id.decode() for id in redis.zinter(sets))

    def summaries(self, ids: Sequence[str]) -> list[BatchSummary]:
        return [BatchSummary.of(batch_of(*row)) for row in self.read_many(ids, "record", "cancel").values()]

    def begin_cancelling(self, account: str, id: str) -> tuple[BatchRecord, RecordLease | None]:
        """Returns the batch and, unless it was cancelled before, a lease under which to finish it."""
        running = self.find(account, id).status in ("validating", "in_progress")
        lease = self.cancel(id) if running else None
        batch = self.find(account, id)
        if "cancelling" not in batch.times:
            if lease:  # it began finalizing just now, and its driver has lost it all the same
                self.renew([lease], release=True)
            raise GatewayError(409, "not_cancellable", f"A batch that is {batch.status} cannot be cancelled.")
        return batch, lease

    def cancel_for_operator(self, id: str) -> tuple[BatchRecord, bool]:
        """Cancel anyone's batch, for any web process to finish. Also returns whether this call did it."""
        batch, lease = self.begin_cancelling(self.read(id, "account")[0].decode(), id)
        if lease:
            self.renew([lease], release=True)
        return batch, lease is not None

    def save(self, lease: RecordLease, batch: BatchRecord, added_bytes: int = 0) -> bool:
        """`added_bytes` of results are new since the last save. Returns whether the account has room."""
        return self.update(lease, {"record": msgspec.json.encode(batch)}, added_bytes) <= self._quota.bytes

    def finish(self, lease: RecordLease, batch: BatchRecord) -> None:
        self.update(lease, {"record": msgspec.json.encode(batch)}, 0, finish_ttl_seconds=self._ttl_seconds)


def batch_of(record: bytes, cancel: bytes) -> BatchRecord:
    batch = msgspec.json.decode(record, type=BatchRecord)
    if cancel and batch.status in ("validating", "in_progress"):
        batch.status, batch.times["cancelling"] = "cancelling", int(cancel)
    return batch
