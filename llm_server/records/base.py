"""What responses, files and batches have in common: an owner, a quota and a lifetime.

lua/lib/records.lua describes how a record is stored. One that is still being worked on is active, and only
the driver that has its lease can change it.
"""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_server.config import Config
from llm_server.errors import GatewayError, account_deleted
from llm_server.records import disk
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script
from llm_server.store.staging import is_large, set_fields_and_call, staged

VERSION = 1
PAGE = 200

Kind = Literal["resp", "file", "batch"]
PutOutcome = Literal[
    "stored",
    "stored_over_quota",  # the caller should drop older records
    "account_deleted",
    "lease_lost",
    "parent_missing",
    "too_many_records",
    "too_many_bytes",
    "too_many_active",
]


class LeaseLost(Exception):
    """Another driver has the record, or its owner has deleted it."""


class RecordLease(Struct, frozen=True):
    id: str
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))


class Quota(Struct, frozen=True):
    count: int
    bytes: int
    active: int = 0


class NewRecord(Struct, frozen=True, omit_defaults=True):
    id: str
    account: str
    size: int
    quota: Quota
    ttl_seconds: float = 0  # for how long it is kept, unless it is active
    parent: str = ""  # the id of a record that must be kept as long as this one
    lease_token: str = ""  # if given, the record starts out active, under this lease
    hidden: bool = False  # it counts against the quota, but its owner cannot see it yet
    may_exceed_quota: bool = False  # it is stored even past the quota's count and bytes
    required_lease: RecordLease | None = None  # it is stored only if this lease is still held


class _Put(Struct):
    outcome: PutOutcome


class _Updated(Struct):
    lease_lost: bool = False
    account_bytes: int = 0
    erased: tuple[str, ...] = ()


class _Cancelled(Struct):
    cancelled: bool


class _Dropped(Struct):
    erased: tuple[str, ...] = ()
    more: bool = False


class _Renewed(Struct):
    lost: tuple[str, ...] = ()


class _Swept(Struct):
    leased: tuple[str, ...] = ()
    erased: tuple[str, ...] = ()


_PUT = Script("records/lua/put.lua", _Put)
_UPDATE = Script("records/lua/update.lua", _Updated)
_CANCEL = Script("records/lua/cancel.lua", _Cancelled)
_DROP = Script("records/lua/drop.lua", _Dropped)
_DROP_OLDEST = Script("records/lua/drop_oldest.lua", _Dropped)
_RENEW_LEASES = Script("records/lua/renew_leases.lua", _Renewed)
_SWEEP = Script("records/lua/sweep.lua", _Swept)


class Records:
    def __init__(self, store: Store, config: Config, kind: Kind) -> None:
        self.store = store
        self._kind = kind
        self._server = config.server
        names = store.names
        self._record, self._index, self._prefix = {
            "resp": (names.response, names.responses, "resp_"),
            "file": (names.file, names.files, "file-"),
            "batch": (names.batch, names.batches, "batch_"),
        }[kind]

    def new_id(self, digits: str = "") -> str:
        # Ids sort by age, so paging can continue after an id that has since been deleted.
        return f"{self._prefix}{time.time_ns() // 1000:014x}{digits or secrets.token_hex(9)}"

    def put(self, new: NewRecord, **fields: bytes) -> PutOutcome:
        with staged(self.store, fields) as key:
            blobs = {} if key else _blobs(fields)
            outcome = self.store.call(_PUT, record=new, version=VERSION, fields=blobs, staged=key).outcome
        if outcome == "lease_lost":
            raise LeaseLost
        if outcome == "account_deleted":
            raise account_deleted()
        return outcome

    def get(self, account: str, id: str, *fields: str) -> list[bytes] | None:
        """Fields of a record that the account can see. A field that is not set is empty."""
        owner, listed, *row = self.store.redis.hmget(
            self._record + id, "account", "listed", "version", *fields
        )
        return _check_version(row) if listed and owner.decode() == account else None

    def read(self, id: str, *fields: str) -> list[bytes]:
        """Fields of a record, whoever owns it."""
        return _check_version(self.store.redis.hmget(self._record + id, "version", *fields))

    def read_many(self, ids: Sequence[str], *fields: str) -> dict[str, list[bytes]]:
        """Fields of those of the records that still exist, whoever owns them."""
        with self.store.redis.pipeline(transaction=False) as pipe:
            for id in ids:
                pipe.hmget(self._record + id, "version", *fields)
            rows = pipe.execute()
        return {id: _check_version(row) for id, row in zip(ids, rows, strict=True) if row[0]}

    def is_active(self, id: str) -> bool:
        return bool(self.store.redis.hexists(self._record + id, "driver"))

    def owners(self, ids: Sequence[str]) -> dict[str, str]:
        """The account of each record that still exists. Every version of the format has one."""
        with self.store.redis.pipeline(transaction=False) as pipe:
            for id in ids:
                pipe.hget(self._record + id, "account")
            return {id: account.decode() for id, account in zip(ids, pipe.execute(), strict=True) if account}

    def walk(
        self, account: str, *fields: str, after: str = "", newest_first: bool = True
    ) -> Iterator[list[bytes]]:
        """Fields of each of the account's records."""
        redis, index = self.store.redis, self._index + account
        first, last = ("+", "-") if newest_first else ("-", "+")
        read_page = redis.zrevrangebylex if newest_first else redis.zrangebylex
        while ids := read_page(index, f"({after}" if after else first, last, 0, PAGE):
            yield from self.read_many([id.decode() for id in ids], *fields).values()
            after = ids[-1].decode()

    def drop(self, *ids: str) -> None:
        self._remove_files(self.store.call(_DROP, ids=ids).erased)

    def drop_oldest(self, account: str, spared: str, max_count: int, max_bytes: int = 2**53) -> None:
        """Drop an account's oldest finished records, except `spared`, until it is within these limits."""
        while True:
            result = self.store.call(
                _DROP_OLDEST,
                kind=self._kind,
                account=account,
                spared=spared,
                max_count=max_count,
                max_bytes=max_bytes,
            )
            self._remove_files(result.erased)
            if not result.more:
                return

    def drop_all(self, account: str) -> None:
        while ids := self.store.redis.zrange(self._index + account, 0, PAGE - 1):
            self.drop(*map(bytes.decode, ids))
            self.store.redis.zrem(self._index + account, *ids)

    def update(
        self,
        lease: RecordLease,
        fields: Mapping[str, bytes],
        added_bytes: int,
        *,
        events: bytes = b"",
        finish_ttl_seconds: float = 0,
    ) -> int:
        """Change an active record, and return the bytes that its account has stored.

        With `finish_ttl_seconds`, the record is finished and then kept for so long.
        """
        args: dict[str, Any] = {
            "lease": lease,
            "added_bytes": added_bytes,
            "events": Blob(events) if events else None,
            "finish_ttl_seconds": finish_ttl_seconds,
        }
        if is_large(fields):
            key, guard = self._record + lease.id, ("driver", lease.token)
            result = set_fields_and_call(self.store, key, guard, fields, _UPDATE, **args)
        else:
            result = self.store.call(_UPDATE, fields=_blobs(fields), **args)
        if not result or result.lease_lost:
            raise LeaseLost
        self._remove_files(result.erased)
        return result.account_bytes

    def cancel(self, id: str) -> RecordLease | None:
        """Returns a lease under which to finish the record. None if it is finished or already cancelled."""
        lease = RecordLease(id)
        return lease if self.store.call(_CANCEL, lease=lease).cancelled else None

    def renew(self, leases: Sequence[RecordLease], *, release: bool = False) -> list[RecordLease]:
        """Renew leases, or `release` them for another process to take. Returns those that were lost."""
        lost = []
        for start in range(0, len(leases), PAGE):
            page = {lease.id: lease for lease in leases[start : start + PAGE]}
            result = self.store.call(_RENEW_LEASES, leases=list(page.values()), release=release)
            lost += [page[id] for id in result.lost]
        return lost

    def sweep(self) -> list[RecordLease]:
        """Drop the records that have expired, and take over the leases that have lapsed."""
        token = secrets.token_hex(8)
        result = self.store.call(_SWEEP, kind=self._kind, token=token)
        self._remove_files(result.erased)
        return [RecordLease(id, token) for id in result.leased]

    def _remove_files(self, ids: Sequence[str]) -> None:
        if ids:
            disk.remove(self._server.files_path, ids)


def purge_records(store: Store, config: Config, account: str) -> None:
    """Delete an account's responses, batches and files."""
    for kind in ("resp", "batch", "file"):
        Records(store, config, kind).drop_all(account)


def newer_format() -> GatewayError:
    """The client should retry: during an upgrade, a newer process can read the record."""
    message = "This was stored by a newer version of the server than the one that answered."
    return GatewayError(503, "version_mismatch", message, retry_after=1)


def _blobs(fields: Mapping[str, bytes]) -> dict[str, Blob]:
    return {name: Blob(value) for name, value in fields.items()}


def _check_version(row: Sequence[bytes | None]) -> list[bytes]:
    if row[0] and int(row[0]) > VERSION:
        raise newer_format()
    return [value or b"" for value in row[1:]]
