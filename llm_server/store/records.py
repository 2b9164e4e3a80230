"""Responses, files and batches are records that have owners, quotas and lifetimes in the same way.

lua/_record.lua describes one. A record that is still being worked on is active, and only the driver
that has its lease can change it.
"""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct

from llm_server.config import Config
from llm_server.errors import GatewayError, account_deleted
from llm_server.store import disk
from llm_server.store.connection import Store

VERSION = 1
PAGE = 200

Kind = Literal["resp", "file", "batch"]


class LeaseLost(Exception):
    """Another driver has the record, or its owner has deleted it."""


class Lease(Struct, frozen=True):
    id: str
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))


class Quota(Struct, frozen=True):
    count: int
    bytes: int
    active: int = 0


class Placing(Struct, frozen=True, omit_defaults=True):
    id: str
    account: str
    size: int
    quota: Quota
    seconds: float = 0  # for how long it is kept, unless it has a driver
    parent: str = ""
    driver: str = ""  # the token of its first lease
    hidden: bool = False  # it takes up room, but is not ready to be seen
    forced: bool = False  # it is stored even past the quota's count and bytes
    under: Lease | None = None  # it is stored only while this lease holds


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

    def new_id(self) -> str:
        # Ids sort by age, so a list can go on after one that has since been deleted.
        return f"{self._prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"

    def put(self, placing: Placing, **fields: bytes) -> str:
        """Returns one of the outcomes that lua/record_put.lua lists."""
        values = _flat(fields)
        outcome: bytes = self.store.run(
            "record_put", msgspec.json.encode(placing), "version", VERSION, *values
        )
        if outcome == b"lease":
            raise LeaseLost
        if outcome == b"account":
            raise account_deleted()
        return outcome.decode()

    def get(self, account: str, id: str, *fields: str) -> list[bytes] | None:
        """Fields of a record that the account can see. One that is not set is empty."""
        owner, listed, *row = self.store.redis.hmget(
            self._record + id, "account", "listed", "version", *fields
        )
        return _checked(row) if listed and owner.decode() == account else None

    def read(self, id: str, *fields: str) -> list[bytes]:
        """Fields of a record, whoever owns it."""
        return _checked(self.store.redis.hmget(self._record + id, "version", *fields))

    def walk(
        self, account: str, *fields: str, after: str = "", newest_first: bool = True
    ) -> Iterator[list[bytes]]:
        """Fields of each of the account's records."""
        redis, index = self.store.redis, self._index + account
        first, last = ("+", "-") if newest_first else ("-", "+")
        ranged = redis.zrevrangebylex if newest_first else redis.zrangebylex
        while ids := ranged(index, f"({after}" if after else first, last, 0, PAGE):
            with redis.pipeline(transaction=False) as pipe:
                for id in ids:
                    pipe.hmget(self._record + id.decode(), "version", *fields)
                rows = pipe.execute()
            yield from (_checked(row) for row in rows if row[0])
            after = ids[-1].decode()

    def drop(self, id: str) -> None:
        self._erase(self.store.run("record_drop", "ids", id)[1])

    def drop_oldest(self, account: str, spared: str, count: int, size: int = 2**53) -> None:
        """Bring an account down to so many records and bytes, as far as its finished records allow."""
        more = True
        while more:
            more, erased = self.store.run("record_drop", "oldest", self._kind, account, spared, count, size)
            self._erase(erased)

    def drop_all(self, account: str) -> None:
        while ids := self.store.redis.zrange(self._index + account, 0, PAGE - 1):
            self._erase(self.store.run("record_drop", "ids", *ids)[1])
            self.store.redis.zrem(self._index + account, *ids)

    def amend(
        self, lease: Lease, fields: Mapping[str, bytes], grow: int, *, events: bytes = b"", keep: float = 0
    ) -> int:
        """Change an active record. `keep`: finish it, and keep it so many seconds.

        Returns the bytes that its account has stored.
        """
        values = _flat(fields)
        row = self.store.run("record_amend", lease.id, lease.token, grow, events, keep, *values)
        if row is None:
            raise LeaseLost
        self._erase(row[1:])
        return int(row[0])

    def cancel(self, id: str) -> Lease | None:
        """The lease under which to wind an active record up, unless somebody has cancelled it before."""
        lease = Lease(id)
        return lease if self.store.run("record_cancel", id, lease.token) else None

    def renew(self, leases: Sequence[Lease], *, release: bool = False) -> list[Lease]:
        """Returns those that are lost."""
        lost = []
        for start in range(0, len(leases), PAGE):
            some = {lease.id: lease for lease in leases[start : start + PAGE]}
            pairs = chain(*[(id, lease.token) for id, lease in some.items()])
            row = self.store.run("record_tend", self._kind, "", "release" if release else "renew", *pairs)
            lost += [some[id.decode()] for id in row[0]]
        return lost

    def tend(self) -> list[Lease]:
        """Drop what has expired, and take the leases that have lapsed."""
        token = secrets.token_hex(8)
        _, taken, erased = self.store.run("record_tend", self._kind, token, "renew")
        self._erase(erased)
        return [Lease(id.decode(), token) for id in taken]

    def _erase(self, ids: Sequence[bytes]) -> None:
        if ids:
            disk.remove(self._server.files_path, [id.decode() for id in ids])


def purge_records(store: Store, config: Config, account: str) -> None:
    """Delete an account's responses, batches and files."""
    for kind in ("resp", "batch", "file"):
        Records(store, config, kind).drop_all(account)


def newer_format() -> GatewayError:
    """It is worth a retry: during an upgrade, another process can read it."""
    message = "This was stored by a newer version of the server than the one that answered."
    return GatewayError(503, "version_mismatch", message, retry_after=1)


def _flat(fields: Mapping[str, bytes]) -> list[bytes]:
    return [each for name, value in fields.items() for each in (name.encode(), value)]


def _checked(row: Sequence[bytes | None]) -> list[bytes]:
    if row[0] and int(row[0]) > VERSION:
        raise newer_format()
    return [value or b"" for value in row[1:]]
