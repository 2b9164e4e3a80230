"""A worker's side of snapshots: finding one, adding one, and keeping their folder within its bounds."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field, structs

from llm_server.cache.snapshots import VERSION, Snapshot, decode_snapshot, remove_files
from llm_server.config import BackendConfig, PromptCacheConfig
from llm_server.generation import EngineInfo, Prefix
from llm_server.scheduler.leases import Lease
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script

Samples = list[tuple[int, float]]  # when each was measured, in milliseconds, and its value

_WRONG_FOLDER_SECONDS = 3600  # for how long a state_dir is ignored once the engine saved elsewhere
_TIMINGS_SECONDS = 86400
# An unproven snapshot counts as last used so long ago, so it displaces none that has been used since.
_UNPROVEN_AGE_MS = 3_600_000

_decode_samples = msgspec.json.Decoder(Samples).decode


class PrefixMatch(Struct, frozen=True):
    prefix: Prefix
    digest: str  # by which snapshots know the prefix
    seen: bool  # in an earlier request
    snapshot: Snapshot | None  # the smallest that holds the prefix


class SnapshotLookup(Struct, frozen=True):
    now: int  # Redis's time, in milliseconds
    timings: dict[str, Samples]  # for the CostModel
    matches: list[PrefixMatch]  # longest prefix first
    unproven_saves: int  # on this backend, since a prompt last came back


class _Match(Struct):
    seen: bool
    snapshot: Blob | None = None


class _Found(Struct):
    slot_disturbed: bool = False
    now: int = 0
    timings: dict[str, Blob] = field(default_factory=dict)
    matches: tuple[_Match, ...] = ()
    unproven_saves: int = 0


class _Checked(Struct):
    intact: bool


class _Reserved(Struct):
    file: str = ""
    dropped: tuple[str, ...] = ()


class _FileList(Struct):
    files: tuple[str, ...] = ()


_FIND = Script("cache/lua/find_snapshots.lua", _Found)
_CHECK_SLOT = Script("cache/lua/check_slot.lua", _Checked)
_RESERVE = Script("cache/lua/reserve_snapshot.lua", _Reserved)
_COMMIT = Script("cache/lua/commit_snapshot.lua", _FileList)
_DROP = Script("cache/lua/drop_snapshot.lua", _FileList)
_COLLECT_TRASH = Script("cache/lua/collect_trash.lua", _FileList)


def identity_of(info: EngineInfo) -> str:
    return _digest(VERSION, info.fingerprint, info.state_format)


def slot_is_undisturbed(store: Store, lease: Lease) -> bool:
    """Whether the job's slot holds what the job put there."""
    return store.call(_CHECK_SLOT, job_id=lease.job, fencing_token=lease.fencing_token).intact


class SnapshotStore:
    """The snapshots in one folder. `folder` is empty if only the engine can reach the files."""

    def __init__(self, store: Store, backend: BackendConfig, bounds: PromptCacheConfig, folder: str) -> None:
        self.folder = folder
        # A folder outlives its engine's port, and engines on one machine may share it.
        self.id = _digest(urlsplit(backend.url).hostname, folder) if folder else backend.id
        self.file_prefix = f"llm-{_digest(store.server.redis_prefix, self.id)[:8]}-"
        self._store = store
        self._backend = backend
        self._bounds = bounds
        self._unproven_key = f"{store.names.snapshot_lock}unproven:{backend.id}"
        self._ttl_ms = max(1, round(bounds.ttl_seconds * 1000))

    @classmethod
    def of(cls, store: Store, backend: BackendConfig, bounds: PromptCacheConfig) -> "SnapshotStore":
        folder = backend.state_dir
        if folder and (not os.path.isdir(folder) or store.redis.exists(_wrong_folder_key(store, backend))):
            folder = ""
        return cls(store, backend, bounds, folder)

    def find(
        self, identity: str, lease: Lease, prefixes: Sequence[Prefix], digests: Sequence[str]
    ) -> SnapshotLookup | None:
        """Look up each prefix by its digest in `digests`.

        None if something else may get into the job's slot, so that nothing can be restored or saved.
        """
        found = self._store.call(
            _FIND,
            store=self.id,
            identity=identity,
            backend=self._backend.id,
            job_id=lease.job,
            fencing_token=lease.fencing_token,
            digests=digests[::-1],
            ttl_ms=self._ttl_ms,
            unproven_key=self._unproven_key,
        )
        if found.slot_disturbed:
            return None
        timings = {name: _decode_samples(samples) for name, samples in found.timings.items()}
        matches = [
            PrefixMatch(
                prefix, digest, match.seen, decode_snapshot(match.snapshot) if match.snapshot else None
            )
            for prefix, digest, match in zip(prefixes[::-1], digests[::-1], found.matches, strict=True)
        ]
        return SnapshotLookup(found.now, timings, matches, found.unproven_saves)

    def slot_holds(self, lease: Lease, restored: Snapshot) -> bool:
        """Whether the slot is undisturbed, and the file that was restored into it was still this snapshot."""
        return self._store.call(
            _CHECK_SLOT,
            store=self.id,
            job_id=lease.job,
            fencing_token=lease.fencing_token,
            file=restored.file,
            nonce=restored.nonce,
        ).intact

    def save_timings(self, identity: str, timings: Mapping[str, Samples]) -> None:
        key = self._store.names.snapshot_timings + self._backend.id + identity
        fields = {name: msgspec.json.encode(samples) for name, samples in timings.items()}
        with self._store.redis.pipeline(transaction=False) as pipe:
            pipe.hset(key, mapping=fields).expire(key, _TIMINGS_SECONDS).execute()

    def count_unproven_save(self) -> None:
        with self._store.redis.pipeline() as pipe:
            pipe.incr(self._unproven_key).pexpire(self._unproven_key, _UNPROVEN_AGE_MS).execute()

    def reset_unproven_saves(self) -> None:
        self._store.redis.delete(self._unproven_key)

    def expected_bytes(self, tokens: int) -> int:
        """The size of a snapshot, going by earlier ones. 0 before the first."""
        bytes_per_token = self._store.redis.hget(self._store.names.snapshot_sizes + self.id, "token")
        return round(tokens * float(bytes_per_token or 0))

    def reserve(self, snapshot: Snapshot, lease: Lease) -> Snapshot | None:
        """The snapshot with its file's name. None if there is no room, or another job saves or saved it."""
        if self.folder:
            digest = _digest(snapshot.identity, snapshot.digests[-1])
            snapshot = structs.replace(snapshot, file=f"{self.file_prefix}{digest}-{snapshot.nonce}.state")
        reserved = self._store.call(
            _RESERVE,
            store=self.id,
            folder=self.folder,
            snapshot=snapshot,
            file_prefix=self.file_prefix,
            job_id=lease.job,
            fencing_token=lease.fencing_token,
            max_files=self._bounds.max_files,
            max_bytes=self._bounds.max_bytes,
            age_ms=self._initial_age_ms(snapshot),
            save_timeout_ms=round((self._backend.first_token_seconds + 60) * 1000),
        )
        remove_files(self.folder, reserved.dropped)
        return structs.replace(snapshot, file=reserved.file) if reserved.file else None

    def commit(self, snapshot: Snapshot, lease: Lease) -> None:
        dropped = self._store.call(
            _COMMIT,
            store=self.id,
            snapshot=snapshot,
            job_id=lease.job,
            fencing_token=lease.fencing_token,
            max_files=self._bounds.max_files,
            max_bytes=self._bounds.max_bytes,
            age_ms=self._initial_age_ms(snapshot),
        )
        remove_files(self.folder, dropped.files)

    def drop(self, snapshot: Snapshot, busy_seconds: float = 0) -> None:
        """`busy_seconds`: for so long the engine may still write the file."""
        dropped = self._store.call(
            _DROP, store=self.id, file=snapshot.file, nonce=snapshot.nonce, busy_ms=busy_seconds * 1000
        )
        remove_files(self.folder, dropped.files)

    def report_wrong_folder(self, file: str) -> None:
        """The engine wrote `file` elsewhere. Use fixed names for a while, and have the file overwritten."""
        names, redis = self._store.names, self._store.redis
        redis.set(_wrong_folder_key(self._store, self._backend), 1, ex=_WRONG_FOLDER_SECONDS)
        redis.zadd(names.snapshot_trash + self._backend.id, {file: 0})

    def collect_trash(self, claim_seconds: float = 0) -> Sequence[str]:
        """Apply the bounds, and return files to erase. No other caller gets them for `claim_seconds`."""
        return self._store.call(
            _COLLECT_TRASH,
            store=self.id,
            max_files=self._bounds.max_files,
            max_bytes=self._bounds.max_bytes,
            claim_ms=round(claim_seconds * 1000),
        ).files

    def mark_erased(self, file: str) -> None:
        self._store.redis.zrem(self._store.names.snapshot_trash + self.id, file)

    def files(self) -> set[str]:
        return {file.decode() for file in self._store.redis.hkeys(self._store.names.snapshots + self.id)}

    def _initial_age_ms(self, snapshot: Snapshot) -> int:
        return min(_UNPROVEN_AGE_MS, self._ttl_ms // 2) if snapshot.unproven else 0


def _wrong_folder_key(store: Store, backend: BackendConfig) -> str:
    return f"{store.names.snapshot_lock}doubt:{_digest(backend.id, backend.state_dir)}"


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]
