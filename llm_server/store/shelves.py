"""A worker's side of saved states: finding one, adding one, and keeping their folder within its bounds."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, structs

from llm_server.config import BackendConfig, PromptCacheConfig
from llm_server.generation import EngineInfo, Prefix
from llm_server.store.connection import Store
from llm_server.store.leases import Lease
from llm_server.store.states import VERSION, State, decode_state, remove_files

Samples = list[tuple[int, float]]  # when each was measured, in milliseconds, and its value

_DOUBT_SECONDS = 3600  # how long a state_dir that proved not to be the engine's is left alone
_GAIN_SECONDS = 86400

_decode_samples = msgspec.json.Decoder(Samples).decode


class Sighting(Struct, frozen=True):
    prefix: Prefix
    seen: bool  # in an earlier request
    state: State | None  # the smallest that holds it


class Findings(Struct, frozen=True):
    now: int
    measured: dict[str, Samples]
    sightings: list[Sighting]  # longest first


def identity_of(info: EngineInfo) -> str:
    return _digest(VERSION, info.fingerprint, info.state_format)


class Shelf:
    """The states in one folder. With no `folder`, only the engine can reach it."""

    def __init__(self, store: Store, backend: BackendConfig, bounds: PromptCacheConfig, folder: str) -> None:
        self.folder = folder
        # A folder outlives its engine's port, and engines on one machine may share it.
        self.id = _digest(urlsplit(backend.url).hostname, folder) if folder else backend.id
        self.stem = f"llm-{_digest(store.server.redis_prefix, self.id)[:8]}-"
        self._store = store
        self._backend = backend
        self._limits = (bounds.max_files, bounds.max_bytes)
        self._ttl = max(1, round(bounds.ttl_seconds * 1000))

    @classmethod
    def of(cls, store: Store, backend: BackendConfig, bounds: PromptCacheConfig) -> "Shelf":
        folder = backend.state_dir
        if folder and (not os.path.isdir(folder) or store.redis.exists(_doubt(store, backend))):
            folder = ""
        return cls(store, backend, bounds, folder)

    def find(self, identity: str, lease: Lease, prefixes: Sequence[Prefix]) -> Findings | None:
        """None if something else may get into the job's slot, so that nothing can be restored or saved."""
        longest_first = prefixes[::-1]
        digests = [prefix.digest for prefix in longest_first]
        row = self._store.run(
            "find_state", self.id, identity, self._backend.id, lease.job, lease.holder, self._ttl, *digests
        )
        if row is None:
            return None
        measured = dict(zip(map(bytes.decode, row[1][::2]), map(_decode_samples, row[1][1::2]), strict=True))
        sightings = [
            Sighting(prefix, bool(seen), decode_state(record) if record else None)
            for prefix, seen, record in zip(longest_first, row[2::2], row[3::2], strict=True)
        ]
        return Findings(row[0], measured, sightings)

    def trusts(self, lease: Lease, restored: State | None) -> bool:
        """Whether the job's slot holds what the job put there."""
        file, nonce = (restored.file, restored.nonce) if restored else ("", "")
        return bool(self._store.run("trust_slot", lease.job, lease.holder, self.id, file, nonce))

    def note(self, identity: str, measured: Mapping[str, Samples]) -> None:
        key = self._store.names.state_gain + self._backend.id + identity
        fields = {name: msgspec.json.encode(samples) for name, samples in measured.items()}
        with self._store.redis.pipeline(transaction=False) as pipe:
            pipe.hset(key, mapping=fields).expire(key, _GAIN_SECONDS).execute()

    def reserve(self, state: State, lease: Lease) -> State | None:
        """The state with a file's name. None if there is no room, or another job saves or has saved it."""
        if self.folder:
            name = f"{self.stem}{_digest(state.identity, state.digests[-1])}-{state.nonce}.state"
            state = structs.replace(state, file=name)
        patience = round((self._backend.first_token_seconds + 60) * 1000)
        args = (msgspec.json.encode(state), self.stem, lease.job, lease.holder, *self._limits, patience)
        file, *dropped = self._store.run("reserve_state", self.id, self.folder, *args)
        self._remove(dropped)
        return structs.replace(state, file=file.decode()) if file else None

    def commit(self, state: State, lease: Lease) -> None:
        record = msgspec.json.encode(state)
        self._remove(self._store.run("commit_state", self.id, record, lease.job, lease.holder, *self._limits))

    def drop(self, state: State, busy_seconds: float = 0) -> None:
        """`busy_seconds`: for so long the engine may still write the file."""
        self._remove(self._store.run("drop_state", self.id, state.file, state.nonce, busy_seconds * 1000))

    def doubt(self, file: str) -> None:
        """The engine wrote `file`, and it is not in this folder: use fixed names, and have it overwritten."""
        names, redis = self._store.names, self._store.redis
        redis.set(_doubt(self._store, self._backend), 1, ex=_DOUBT_SECONDS)
        redis.zadd(names.state_trash + self._backend.id, {file: 0})

    def trash(self, seconds: float = 0) -> list[str]:
        """Apply the bounds, and name files to erase. With `seconds`, they are the caller's for so long."""
        files = self._store.run("tidy_shelf", self.id, *self._limits, round(seconds * 1000))
        return [file.decode() for file in files]

    def erased(self, file: str) -> None:
        self._store.redis.zrem(self._store.names.state_trash + self.id, file)

    def files(self) -> set[str]:
        return {file.decode() for file in self._store.redis.hkeys(self._store.names.state + self.id)}

    @contextmanager
    def idle_slot(self, seconds: float) -> Iterator[int | None]:
        """A slot that no job gets meanwhile, if one is idle. What it holds counts as lost."""
        slot = self._store.run("lend_slot", self._backend.id, "borrow", round(seconds * 1000))
        try:
            yield slot
        finally:
            if slot is not None:
                self._store.run("lend_slot", self._backend.id, "return", slot)

    def reclaim_slots(self) -> None:
        """Put back the slots that a worker had borrowed when it died."""
        self._store.run("lend_slot", self._backend.id, "look")

    def _remove(self, files: list[bytes]) -> None:
        remove_files(self.folder, map(bytes.decode, files))


def _doubt(store: Store, backend: BackendConfig) -> str:
    return f"{store.names.state_lock}doubt:{_digest(backend.id, backend.state_dir)}"


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]
