"""Document caches: the documents themselves, from which any saved state can be made again."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gevent
import msgspec
from msgspec import Struct, field

from llm_server.config import StorageConfig
from llm_server.errors import GatewayError, account_deleted, not_found
from llm_server.store.connection import Store, StoreError
from llm_server.store.records import newer_format
from llm_server.store.states import erase_document_states

VERSION = 1
LOCK_SECONDS = 6  # renewed while its holder lives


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


class DocumentCaches:
    """Those of one account."""

    def __init__(self, store: Store, account: str) -> None:
        self._store = store
        self._account = account

    def get(self, name: str, param: str | None = None) -> DocumentCache:
        record = self._store.redis.get(self._key(name))
        if record is None:
            raise _missing(name, param)
        cache = msgspec.json.decode(record, type=DocumentCache)
        if cache.summary.version > VERSION:
            raise newer_format()
        return cache

    def summaries(self) -> list[Summary]:
        records = self._store.redis.hgetall(self._store.names.document_caches + self._account)
        return [msgspec.json.decode(records[name], type=Summary) for name in sorted(records)]

    def check(self, cache: DocumentCache, quota: StorageConfig) -> None:
        """Raise what `save` would raise now."""
        self._put(cache, b"", quota)

    def save(self, cache: DocumentCache, quota: StorageConfig) -> None:
        """Add it, or put it in the place of its previous revision."""
        self._put(cache, msgspec.json.encode(cache), quota)

    def delete(self, name: str) -> None:
        id = self._store.run("delete_documents", self._account, name)
        if id is None:
            raise _missing(name, None)
        erase_document_states(self._store, id.decode())

    @contextmanager
    def draft(self, cache: DocumentCache, seconds: float) -> Iterator[str]:
        """A name by which a request can use `cache` before it is saved. No stored cache has such a name."""
        name = f"~{cache.summary.revision}"
        self._store.redis.set(self._key(name), msgspec.json.encode(cache), px=max(1, round(seconds * 1000)))
        try:
            yield name
        except GatewayError:
            if not cache.summary.previous:
                erase_document_states(self._store, cache.summary.id)
            raise
        finally:
            with suppress(StoreError):
                self._store.redis.delete(self._key(name))

    @contextmanager
    def turn(self, name: str, patience: float) -> Iterator[None]:
        """Changes to one cache take turns, so that each is built on the last."""
        key = self._store.names.document_lock + self._full(name)
        lock = self._store.redis.lock(key, timeout=LOCK_SECONDS, sleep=0.05, thread_local=False)
        if not lock.acquire(blocking_timeout=patience):
            raise _busy(name)

        def renew() -> None:
            while True:
                gevent.sleep(LOCK_SECONDS / 3)
                with suppress(StoreError):  # `save` refuses a change that was overtaken
                    lock.reacquire()

        renewing = gevent.spawn(renew)
        try:
            yield
        finally:
            renewing.kill()
            with suppress(StoreError):
                lock.release()

    def _key(self, name: str) -> str:
        return self._store.names.document_cache + self._full(name)

    def _full(self, name: str) -> str:
        # A name that a client sends may hold anything, and must not reach into a longer account's.
        return f"{self._account} {name.replace(' ', '?')}"

    def _put(self, cache: DocumentCache, record: bytes, quota: StorageConfig) -> None:
        summary, most, most_bytes = cache.summary, quota.max_document_caches, quota.max_document_bytes
        args = (summary.name, msgspec.json.encode(summary), record, summary.previous, most, most_bytes)
        problem, figure = self._store.run("save_documents", self._account, *args)
        if problem == b"exists":
            message = f"The document cache {summary.name!r} exists already. Add to it, or delete it first."
            raise GatewayError(409, "already_exists", message, param="name")
        if problem == b"changed":
            self.get(summary.name)
            raise _busy(summary.name)
        if problem == b"account":
            raise account_deleted()
        if problem == b"caches":
            raise _over_quota(f"has {figure} document caches, and its quota (max_document_caches) is {most}")
        if problem == b"bytes":
            raise _over_quota(
                f"would have {figure} bytes of documents, and its quota (max_document_bytes) is {most_bytes}"
            )


def document_totals(store: Store) -> tuple[int, int]:
    """How many document caches there are, and the bytes of their text."""
    sizes = store.redis.hgetall(store.names.document_totals)
    with store.redis.pipeline(transaction=False) as pipe:
        for account in sizes:
            pipe.hlen(store.names.document_caches + account.decode())
        return sum(pipe.execute()), sum(map(int, sizes.values()))


def delete_document_caches(store: Store, account: str = "") -> int:
    """Delete those of one account, or of all, with their saved states. Returns how many."""
    accounts = [account] if account else map(bytes.decode, store.redis.hkeys(store.names.document_totals))
    count = 0
    for caches in [DocumentCaches(store, each) for each in accounts]:
        for summary in caches.summaries():
            with suppress(GatewayError):  # its owner was quicker
                caches.delete(summary.name)
                count += 1
    return count


def _missing(name: str, param: str | None) -> GatewayError:
    return not_found(f"For this key, the document cache {name[:200]!r}", param, "document_cache_not_found")


def _busy(name: str) -> GatewayError:
    message = f"The document cache {name!r} is being changed by another request. Try again."
    return GatewayError(409, "conflict", message, retry_after=1)


def _over_quota(what: str) -> GatewayError:
    return GatewayError(413, "storage_quota_exceeded", f"This account {what}. Delete a document cache first.")
