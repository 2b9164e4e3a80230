"""Making restored keys agree with each other.

A backup reads each key at another moment, so an index or a total may have been read before or after the
change to its record. The records are taken as true, and the rest is worked out from them.
"""

from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from llm_server.accounts.account import decode_account, indexed_email
from llm_server.accounts.identities import Identities
from llm_server.accounts.keys import KeyRecord
from llm_server.backup.contents import PAGE, pages_of
from llm_server.cache.documents import Summary
from llm_server.cache.shares import Shares
from llm_server.config import Config
from llm_server.records.base import Kind, Records
from llm_server.store.connection import Store


class _DocumentCache(Struct):
    summary: Raw


def rebuild(store: Store, config: Config) -> None:
    _list_accounts_and_keys(store)
    _list_identities(store)
    _list_document_caches(store)
    Shares(store).rebuild()
    _count_dependents(store)
    names = store.names
    kinds = (
        _Kind(
            "batch", names.batch, names.batches, names.file_sizes, names.batches_expiry, names.batches_active
        ),
        _Kind("file", names.file, names.files, names.file_sizes, names.files_expiry),
        _Kind(
            "resp",
            names.response,
            names.responses,
            names.response_sizes,
            names.responses_expiry,
            names.responses_active,
        ),
    )
    for kind in kinds:
        _list_records(store, kind)
    for kind in kinds:  # only now, since dropping a record also changes the totals of its parent
        _drop_deleted_records(store, config, kind)
    for id in _each(store, names.response_events):
        if not store.redis.exists(names.response + id):
            store.redis.unlink(names.response_events + id)


class _Kind(Struct):
    """As in records/lua/lib/records.lua."""

    name: Kind
    record: str
    index: str
    totals: str
    expiry: str
    active: str = ""


def _pages(store: Store, name: str, step: str = "") -> Iterator[list[str]]:
    """What follows `name` in each of its keys, exactly once for each `step`."""
    for keys in pages_of(store, name):
        with store.redis.pipeline(transaction=False) as pipe:
            for key in keys:
                pipe.sadd(store.names.restoring, step.encode() + key)
            fresh = pipe.execute()
        yield [key.decode().removeprefix(name) for key, new in zip(keys, fresh, strict=True) if new]


def _each(store: Store, name: str) -> Iterator[str]:
    return chain.from_iterable(_pages(store, name))


def _rows(store: Store, name: str, step: str, *fields: str) -> Iterator[dict[str, list[Any]]]:
    """Pages of records: these fields of each, by its id."""
    for ids in _pages(store, name, step):
        with store.redis.pipeline(transaction=False) as pipe:
            for id in ids:
                pipe.hmget(name + id, fields)
            rows = pipe.execute()
        yield dict(zip(ids, rows, strict=True))


def _list_accounts_and_keys(store: Store) -> None:
    """A key that is in no list would work, and could not be revoked."""
    redis, names = store.redis, store.names
    for address, name in redis.hgetall(names.account_emails).items():
        stored = redis.get(names.account.encode() + name)
        if not stored or indexed_email(decode_account(stored).email) != address.decode():
            redis.hdel(names.account_emails, address)
    for name in _each(store, names.account):
        account = decode_account(redis.get(names.account + name))
        redis.zadd(names.accounts, {name: 0})
        if account.team:
            redis.zadd(names.team_members + account.team, {name: 0})
        if account.person:
            redis.hset(names.people + account.frontend, account.person, name)
        if account.email:
            redis.hsetnx(names.account_emails, indexed_email(account.email), name)
    for digest in _each(store, names.key):
        key = msgspec.json.decode(redis.get(names.key + digest), type=KeyRecord)
        if redis.exists(names.account + key.account):
            redis.hset(names.key_ids, key.id, digest)
            redis.sadd(names.account_keys + key.account, key.id)
        else:
            redis.unlink(names.key + digest)


def _list_identities(store: Store) -> None:
    """One whose account has gone would sign its person in to the next account of that name."""
    redis, names, identities = store.redis, store.names, Identities(store)
    for identity in filter(None, map(identities.get, _each(store, names.identity))):
        if redis.exists(names.account + identity.account):
            redis.sadd(names.account_identities + identity.account, identity.id)
        else:
            redis.unlink(names.identity + identity.id)


def _list_document_caches(store: Store) -> None:
    redis, names = store.redis, store.names
    for qualified in _each(store, names.document_cache):
        account, _, name = qualified.rpartition(" ")
        key = names.document_cache + qualified
        if name.startswith("~") or not redis.exists(names.account + account):  # a draft, or being purged
            redis.unlink(key)
            continue
        summary = bytes(msgspec.json.decode(redis.get(key), type=_DocumentCache).summary)
        redis.hset(names.document_caches + account, name, summary)
        redis.hincrby(names.document_totals, account, msgspec.json.decode(summary, type=Summary).bytes)


def _count_dependents(store: Store) -> None:
    redis, names = store.redis, store.names
    for children, parents in ((names.response, names.response), (names.batch, names.file)):
        for keys in pages_of(store, parents):
            with redis.pipeline(transaction=False) as pipe:
                for key in keys:
                    pipe.hdel(key, "holds")
                pipe.execute()
        for rows in _rows(store, children, "holds ", "parent"):
            keys = [parents.encode() + parent for (parent,) in rows.values() if parent]
            with redis.pipeline(transaction=False) as pipe:
                for key in keys:
                    pipe.exists(key)
                for key in compress(keys, pipe.execute()):
                    pipe.hincrby(key, "holds", 1)
                pipe.execute()


def _list_records(store: Store, kind: _Kind) -> None:
    for rows in _rows(store, kind.record, "list ", "account", "size", "reserved"):
        with store.redis.pipeline(transaction=False) as pipe:
            for id, (owner, size, reserved) in rows.items():
                account, active = owner.decode(), reserved is not None
                pipe.zadd(kind.index + account, {id: 0})
                for total, amount in (("bytes", size), ("active", active), ("reserved", reserved)):
                    if int(amount or 0):
                        pipe.hincrby(kind.totals + account, total, int(amount))
                if active:  # with a lease that has lapsed, so that the first web process takes it up
                    pipe.zadd(kind.active, {id: 0}).zrem(kind.expiry, id)
            pipe.execute()


def _drop_deleted_records(store: Store, config: Config, kind: _Kind) -> None:
    """Drop what was deleted during the backup or was still being uploaded. Such a record lacks some part."""
    records = Records(store, config, kind.name)
    with store.redis.pipeline(transaction=False) as pipe:
        for rows in _rows(store, kind.record, "drop ", "account", "listed", "driver"):
            for id, (owner, _, _) in rows.items():
                pipe.exists(store.names.account.encode() + (owner or b"")).zscore(kind.expiry, id)
            replies = iter(pipe.execute())
            for id, (_, listed, driver) in rows.items():
                has_owner, expiry = next(replies), next(replies)
                has_bytes = kind.name != "file" or (config.server.files_path / id).exists()
                if not (listed and has_owner and has_bytes and (driver or expiry is not None)):
                    records.drop(id)
        cursor = None
        while cursor != 0:
            cursor, page = store.redis.zscan(kind.expiry, cursor or 0, count=PAGE)
            for member, _ in page:
                pipe.exists(kind.record.encode() + member)
            if gone := [member for (member, _), there in zip(page, pipe.execute(), strict=True) if not there]:
                store.redis.zrem(kind.expiry, *gone)
