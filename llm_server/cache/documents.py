"""Document caches: the documents' text, from which their snapshots can always be rebuilt."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import gevent
import msgspec
from msgspec import Struct, field

from llm_server.cache.snapshots import erase_document_snapshots
from llm_server.config import StorageConfig
from llm_server.errors import GatewayError, account_deleted, not_found
from llm_server.records.base import newer_format
from llm_server.store.connection import Store, StoreError
from llm_server.store.scripts import Blob, Script
from llm_server.store.staging import staged

VERSION = 1
NOT_FOUND = "document_cache_not_found"
LOCK_SECONDS = 6  # the lock is renewed while the request that has it runs


class Document(Struct, frozen=True):
    text: str
    id: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)


class Summary(Struct, frozen=True, kw_only=True):
    version: int
    id: str  # never used again, unlike its name
    name: str
    model: str  # as its owner named it
    revision: str
    previous: str = ""  # the revision that this one extends
    created: int
    updated: int
    count: int = 0
    bytes: int = 0
    tokens: int = 0


class DocumentCache(Struct, frozen=True):
    summary: Summary
    instructions: str
    filters: dict[str, Any]
    documents: tuple[Document, ...]


class _Saved(Struct):
    problem: Literal["", "exists", "changed", "account_deleted", "too_many_caches", "too_many_bytes"] = ""
    amount: int = 0  # of caches or bytes, if that is over the quota


class _Deleted(Struct):
    id: str | None = None


_SAVE = Script("cache/lua/save_documents.lua", _Saved)
_DELETE = Script("cache/lua/delete_documents.lua", _Deleted)


class DocumentCaches:
    """The document caches of one account."""

    def __init__(self, store: Store, account: str) -> None:
        self._store = store
        self._account = account

    def get(self, name: str, param: str | None = None) -> DocumentCache:
        record = self._store.redis.get(self._key(name))
        if record is None:
            raise missing_cache(name, param)
        cache = msgspec.json.decode(record, type=DocumentCache)
        if cache.summary.version > VERSION:
            raise newer_format()
        return cache

    def summary(self, name: str) -> Summary | None:
        record = self._store.redis.hget(self._store.names.document_caches + self._account, name)
        return msgspec.json.decode(record, type=Summary) if record else None

    def summaries(self) -> list[Summary]:
        records = self._store.redis.hgetall(self._store.names.document_caches + self._account)
        return [msgspec.json.decode(records[name], type=Summary) for name in sorted(records)]

    def check(self, cache: DocumentCache, quota: StorageConfig) -> None:
        """Raise what `save` would raise now."""
        self._put(cache, quota)

    def save(self, cache: DocumentCache, quota: StorageConfig) -> None:
        """Add a cache, or replace its previous revision."""
        record = msgspec.json.encode(cache)
        with staged(self._store, record) as key:
            self._put(cache, quota, None if key else Blob(record), key)

    def delete(self, name: str) -> None:
        id = self._store.call(_DELETE, account=self._account, name=name).id
        if id is None:
            raise missing_cache(name)
        erase_document_snapshots(self._store, id)

    @contextmanager
    def draft(self, cache: DocumentCache, seconds: float) -> Iterator[str]:
        """A name by which a request can use `cache` before it is saved. No stored cache has such a name."""
        name = f"~{cache.summary.revision}"
        self._store.redis.set(self._key(name), msgspec.json.encode(cache), px=max(1, round(seconds * 1000)))
        try:
            yield name
        except GatewayError:
            if not cache.summary.previous:
                erase_document_snapshots(self._store, cache.summary.id)
            raise
        finally:
            with suppress(StoreError):
                self._store.redis.delete(self._key(name))

    @contextmanager
    def locked(self, name: str, wait_seconds: float) -> Iterator[None]:
        """Serialise changes to one cache, so that each builds on the one before."""
        key = self._store.names.document_lock + self._qualified(name)
        lock = self._store.redis.lock(key, timeout=LOCK_SECONDS, sleep=0.05, thread_local=False)
        if not lock.acquire(blocking_timeout=wait_seconds):
            raise _busy(name)

        def renew() -> None:
            while True:
                gevent.sleep(LOCK_SECONDS / 3)
                with suppress(StoreError):  # if the lock is lost, `save` still detects a conflict
                    lock.reacquire()

        renewing = gevent.spawn(renew)
        try:
            yield
        finally:
            renewing.kill()
            with suppress(StoreError):
                lock.release()

    def _key(self, name: str) -> str:
        return self._store.names.document_cache + self._qualified(name)

    def _qualified(self, name: str) -> str:
        # Accounts may have spaces in their names, so a space in `name` could address another account's cache.
        return f"{self._account} {name.replace(' ', '?')}"

    def _put(
        self,
        cache: DocumentCache,
        quota: StorageConfig,
        record: Blob | None = None,
        staged_key: str | None = None,
    ) -> None:
        summary, max_caches, max_bytes = cache.summary, quota.max_document_caches, quota.max_document_bytes
        result = self._store.call(
            _SAVE,
            account=self._account,
            summary=Blob(msgspec.json.encode(summary)),
            record=record,
            staged=staged_key,
            max_caches=max_caches,
            max_bytes=max_bytes,
        )
        problem, amount = result.problem, result.amount
        if problem == "exists":
            message = f"The document cache {summary.name!r} exists already. Add to it, or delete it first."
            raise GatewayError(409, "already_exists", message, param="name")
        if problem == "changed":
            self.get(summary.name)  # raises a 404 if it was deleted
            raise _busy(summary.name)
        if problem == "account_deleted":
            raise account_deleted()
        if problem == "too_many_caches":
            raise _over_quota(
                f"has {amount} document caches, and its quota (max_document_caches) is {max_caches}"
            )
        if problem == "too_many_bytes":
            raise _over_quota(
                f"would have {amount} bytes of documents, and its quota (max_document_bytes) is {max_bytes}"
            )


def document_totals(store: Store) -> tuple[int, int]:
    """How many document caches there are, and the bytes of their text."""
    sizes = store.redis.hgetall(store.names.document_totals)
    with store.redis.pipeline(transaction=False) as pipe:
        for account in sizes:
            pipe.hlen(store.names.document_caches + account.decode())
        return sum(pipe.execute()), sum(map(int, sizes.values()))


def delete_document_caches(store: Store, account: str = "") -> int:
    """Delete the caches of one account, or of all, with their snapshots. Returns how many."""
    accounts = [account] if account else map(bytes.decode, store.redis.hkeys(store.names.document_totals))
    count = 0
    for caches in [DocumentCaches(store, each) for each in accounts]:
        for summary in caches.summaries():
            with suppress(GatewayError):  # its owner deleted it meanwhile
                caches.delete(summary.name)
                count += 1
    return count


def missing_cache(name: str, param: str | None = None) -> GatewayError:
    return not_found(f"For this key, the document cache {name[:200]!r}", param, NOT_FOUND)


def _busy(name: str) -> GatewayError:
    message = f"The document cache {name!r} is being changed by another request. Try again."
    return GatewayError(409, "conflict", message, retry_after=1)


def _over_quota(what: str) -> GatewayError:
    return GatewayError(413, "storage_quota_exceeded", f"This account {what}. Delete a document cache first.")
