"""Batches. A driver saves all its progress in one write, so whatever Redis has kept is consistent."""

import time

import msgspec
from msgspec import Struct, field

from llm_server.config import Config
from llm_server.errors import GatewayError, not_found
from llm_server.store.connection import Store
from llm_server.store.files import missing_file
from llm_server.store.records import Lease, Placing, Quota, Records


class Problem(Struct, frozen=True):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Progress(Struct):
    """Lines start in the order of the plan. Those before `next` have their answer, except the `open`."""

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


class Batches(Records):
    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(store, config, "batch")
        storage = config.storage
        self._quota = Quota(storage.max_files, storage.max_file_bytes, storage.max_active_batches)
        self._seconds = storage.file_ttl_seconds

    def create(self, batch: BatchRecord) -> Lease:
        """Its input file is kept for as long as it runs, even if deleted or expired."""
        lease, quota = Lease(batch.id), self._quota
        placing = Placing(batch.id, batch.account, 0, quota, 0, batch.input_file_id, lease.token, forced=True)
        outcome = self.put(placing, record=msgspec.json.encode(batch))
        if outcome == "parent":
            raise missing_file(batch.input_file_id, "input_file_id")
        if outcome == "active":
            message = f"This account has too many unfinished batches: max_active_batches is {quota.active}."
            raise GatewayError(429, "rate_limit_exceeded", message, retry_after=30)
        if outcome == "crowded":
            self.drop_oldest(batch.account, batch.id, quota.count)
        return lease

    def find(self, account: str, id: str) -> BatchRecord:
        row = self.get(account, id, "record", "cancel")
        if row is None:
            raise not_found(f"The batch {id[:100]!r}")
        return batch_of(*row)

    def save(self, lease: Lease, batch: BatchRecord, grow: int = 0) -> bool:
        """`grow`: the bytes of results since the last time. Returns whether the account has room left."""
        return self.amend(lease, {"record": msgspec.json.encode(batch)}, grow) <= self._quota.bytes

    def finish(self, lease: Lease, batch: BatchRecord) -> None:
        self.amend(lease, {"record": msgspec.json.encode(batch)}, 0, keep=self._seconds)


def batch_of(record: bytes, cancel: bytes) -> BatchRecord:
    batch = msgspec.json.decode(record, type=BatchRecord)
    if cancel and batch.status in ("validating", "in_progress"):
        batch.status, batch.times["cancelling"] = "cancelling", int(cancel)
    return batch
