"""Reading and deleting the records of recent requests. lua/lib/recent.lua says how they are kept."""

from collections.abc import Callable
from types import NoneType

import msgspec
from msgspec import structs

from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script
from llm_server.usage.aggregation import FAILURE_LOGS, RECENT_MS
from llm_server.usage.ledger import LedgerEntry

_decode_entry = msgspec.json.Decoder(LedgerEntry).decode
_FORGET_FAILURES = Script("usage/lua/forget_failures.lua", NoneType)


def recent_requests(store: Store) -> list[LedgerEntry]:
    """One record for each request, newest first."""
    entries = [_decode_entry(stored) for stored in store.redis.zrange(store.names.recent, 0, -1)]
    entries += [entry for log in FAILURE_LOGS for entry in _failures(store, log).values()]
    records = {entry.request: entry for entry in entries if entry.counted}
    for entry in entries:
        if not entry.counted:
            counted = records.get(entry.request)
            records[entry.request] = _with_cause(counted, entry) if counted else entry
    return sorted(records.values(), key=lambda entry: entry.at, reverse=True)


def failures_of_accounts(store: Store, seconds: int) -> list[LedgerEntry]:
    """Those of the last `seconds` that are still kept, newest first."""
    since = (int(store.redis.time()[0]) - seconds) * 1000
    entries = [entry for entry in _failures(store, "accounts").values() if entry.at >= since]
    return sorted(entries, key=lambda entry: entry.at, reverse=True)


def forget_old_requests(store: Store) -> None:
    oldest = int(store.redis.time()[0]) * 1000 - RECENT_MS
    store.redis.zremrangebyscore(store.names.recent, "-inf", oldest)
    _forget_failures(store, lambda entry: entry.at <= oldest)


def forget_requests_of(store: Store, account: str) -> None:
    recent = store.redis.zrange(store.names.recent, 0, -1)
    if own := [stored for stored in recent if _decode_entry(stored).account == account]:
        store.redis.zrem(store.names.recent, *own)
    _forget_failures(store, lambda entry: entry.account == account)


def _forget_failures(store: Store, unwanted: Callable[[LedgerEntry], bool]) -> None:
    for log in FAILURE_LOGS:
        if members := [Blob(member) for member, entry in _failures(store, log).items() if unwanted(entry)]:
            store.call(_FORGET_FAILURES, log=log, members=members)


def _failures(store: Store, log: str) -> dict[bytes, LedgerEntry]:
    members = store.redis.zrange(store.names.failures + log, 0, -1)
    return {member: _decode_entry(member.rpartition(b"\n")[2]) for member in members}


def _with_cause(counted: LedgerEntry, failure: LedgerEntry) -> LedgerEntry:
    """The scheduler's record of a request, with the failure that its client was then given."""
    fields = ("status", "code", "message", "param", "reason", "route")
    return structs.replace(counted, **{name: getattr(failure, name) for name in fields})
