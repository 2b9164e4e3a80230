"""What each account used of each model on each day. Days are UTC, and are numbered from 1970."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec import structs

from llm_server.config import DAY, Config
from llm_server.pacing import give_way
from llm_server.store.connection import Store
from llm_server.store.folding import RECENT_MS, VERSION, fold
from llm_server.store.ledger import Entry
from llm_server.store.tally import Used

T = TypeVar("T")
Row = tuple[int, str, str, Used]  # day, account, model

_PIECE = 1000
_decode_models = msgspec.json.Decoder(dict[str, Used]).decode


def today(store: Store) -> int:
    return int(store.redis.time()[0]) // DAY


def total(parts: Iterable[Used]) -> Used:
    return Used(*map(sum, zip(*map(structs.astuple, parts), strict=True)))


def totals_by(rows: Iterable[Row], name_of: Callable[[Row], T]) -> dict[T, Used]:
    parts = defaultdict(list)
    for row in rows:
        parts[name_of(row)].append(row[3])
    return {name: total(its) for name, its in parts.items()}


def totals_of(store: Store, accounts: Sequence[str], first: int, last: int) -> dict[str, Used]:
    """In the order of `accounts`."""
    used = totals_by(usage_of(store, accounts, first, last), lambda row: row[1])
    return {account: used.get(account, Used()) for account in accounts}


def usage_rows(store: Store, first: int, last: int) -> Iterator[Row]:
    """Everybody's usage, by day and then by account."""
    for day, accounts, usages in _pieces(store, first, last):
        for account, models in zip(accounts, usages, strict=True):
            for model, used in models.items():
                yield day, account.decode(), model, used


def usage_summary(store: Store, first: int, last: int) -> tuple[list[Row], list[str]]:
    """Rows that add up to each day's usage of each model, and the accounts with the most tokens first."""
    rows: list[Row] = []
    tokens: dict[bytes, int] = defaultdict(int)
    for day, accounts, usages in _pieces(store, first, last):
        parts = defaultdict(list)
        for account, models in zip(accounts, usages, strict=True):
            for model, used in models.items():
                tokens[account] += used.prompt_tokens + used.completion_tokens
                parts[model].append(used)
        rows += [(day, "", model, total(its)) for model, its in parts.items()]
    return rows, [account.decode() for account in sorted(tokens, key=tokens.__getitem__, reverse=True)]


def usage_of(store: Store, accounts: Sequence[str], first: int, last: int) -> list[Row]:
    days = _days(store, first, last) if accounts else []
    with store.redis.pipeline(transaction=False) as pipe:
        for day in days:
            pipe.hmget(_key(store, day), accounts)
        pages = pipe.execute()
    return [
        (day, account, model, used)
        for day, page in zip(days, pages, strict=True)
        for account, stored in zip(accounts, page, strict=True)
        if stored
        for model, used in _decode_models(stored).items()
    ]


def heaviest_today(store: Store, count: int) -> dict[str, Used]:
    """The accounts that took the most engine time."""
    day = today(store)
    accounts = [each.decode() for each in store.redis.zrevrange(_ranks(store, day), 0, count - 1)]
    return totals_of(store, accounts, day, day)


def charged_today(store: Store, account: str) -> int:
    """What counts against tokens_per_day now, with what running requests have reserved."""
    day, used = store.redis.hmget(store.names.limits + account, "day", "used")
    return int(used) if day and int(day) == today(store) else 0


def recent_requests(store: Store) -> list[Entry]:
    """Newest first."""
    stored = store.redis.zrevrange(store.names.recent, 0, -1)
    return msgspec.json.decode(b"[%s]" % b",".join(stored), type=list[Entry])


def forget_old_usage(store: Store, config: Config) -> None:
    seconds = int(store.redis.time()[0])
    store.redis.zremrangebyscore(store.names.recent, "-inf", seconds * 1000 - RECENT_MS)
    for day in _days(store, 0, seconds // DAY - config.storage.usage_days):
        store.redis.unlink(_key(store, day))
        store.redis.zrem(store.names.usage + "days", day)


def purge_usage(store: Store, account: str) -> None:
    """Forget the usage and recent requests of an account that has been deleted. The totals name nobody."""
    fold(store)
    recent = store.redis.zrange(store.names.recent, 0, -1)
    with store.redis.pipeline(transaction=False) as pipe:
        for day in _days(store, 0, today(store) + 1):
            pipe.hdel(_key(store, day), account).zrem(_ranks(store, day), account)
        for stored in recent:
            if msgspec.json.decode(stored, type=Entry).account == account:
                pipe.zrem(store.names.recent, stored)
        pipe.execute()


def _pieces(store: Store, first: int, last: int) -> Iterator[tuple[int, list[bytes], list[dict[str, Used]]]]:
    """A day, some of its accounts, and their usage of each model. Others get their turn between pieces."""
    for day in _days(store, first, last):
        stored: dict[bytes, bytes] = {}
        cursor = None
        while cursor != 0:
            cursor, page = store.redis.hscan(_key(store, day), cursor or 0, count=_PIECE)
            stored |= page
        accounts = sorted(stored)
        for start in range(0, len(accounts), _PIECE):
            some = accounts[start : start + _PIECE]
            yield day, some, [_decode_models(stored[account]) for account in some]
            give_way()


def _days(store: Store, first: int, last: int) -> list[int]:
    return [int(day) for day in store.redis.zrangebyscore(store.names.usage + "days", first, last)]


def _key(store: Store, day: int) -> str:
    return f"{store.names.usage_day}{VERSION}:{day}"


def _ranks(store: Store, day: int) -> str:
    return f"{store.names.usage}ranks:{day}"
