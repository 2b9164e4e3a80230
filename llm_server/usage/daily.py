"""What each account used of each model on each day. Days are UTC, and are numbered from 1970.

An account's usage on a day is stored by model, or by "model|team" if it was in a team at the time. So what it
used stays with that team when it moves.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import structs

from llm_server.config import DAY, Config
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.connection import Store
from llm_server.usage.aggregation import VERSION, aggregate
from llm_server.usage.recent import forget_old_requests, forget_requests_of
from llm_server.usage.tally import ModelUsage

T = TypeVar("T")

_CHUNK = 1000
_decode_models = msgspec.json.Decoder(dict[str, ModelUsage]).decode


class Row(NamedTuple):
    day: int
    account: str
    model: str
    team: str
    used: ModelUsage


def today(store: Store) -> int:
    return int(store.redis.time()[0]) // DAY


def total(parts: Iterable[ModelUsage]) -> ModelUsage:
    return ModelUsage(*map(sum, zip(*map(structs.astuple, parts), strict=True)))


def totals_by(rows: Iterable[Row], name_of: Callable[[Row], T]) -> dict[T, ModelUsage]:
    parts = defaultdict(list)
    for row in rows:
        parts[name_of(row)].append(row.used)
    return {name: total(group) for name, group in parts.items()}


def totals_of(
    store: Store, accounts: Sequence[str], first: int, last: int, team: str = ""
) -> dict[str, ModelUsage]:
    """In the order of `accounts`. Here and below, a `team` leaves out what was not used in it."""
    used = totals_by(usage_of(store, accounts, first, last, team), lambda row: row.account)
    return {account: used.get(account, ModelUsage()) for account in accounts}


def usage_rows(store: Store, first: int, last: int, team: str = "") -> Iterator[Row]:
    """Everybody's usage, by day and then by account."""
    for day, accounts, usages in _chunks(store, first, last):
        for account, models in zip(accounts, usages, strict=True):
            yield from _rows(day, account.decode(), models, team)


def usage_summary(store: Store, first: int, last: int, team: str = "") -> tuple[list[Row], list[str]]:
    """Rows that add up to each day's usage by model and team, and the accounts with the most tokens first."""
    rows: list[Row] = []
    tokens: dict[bytes, int] = defaultdict(int)
    for day, accounts, usages in _chunks(store, first, last):
        parts = defaultdict(list)
        for account, models in zip(accounts, usages, strict=True):
            for field, used in models.items():
                if not team or field.partition("|")[2] == team:
                    tokens[account] += used.prompt_tokens + used.completion_tokens
                    parts[field].append(used)
        rows += _rows(day, "", {field: total(group) for field, group in parts.items()}, team)
    return rows, [account.decode() for account in sorted(tokens, key=tokens.__getitem__, reverse=True)]


def usage_of(store: Store, accounts: Sequence[str], first: int, last: int, team: str = "") -> list[Row]:
    days = _days(store, first, last) if accounts else []
    with store.redis.pipeline(transaction=False) as pipe:
        for day in days:
            pipe.hmget(_key(store, day), accounts)
        pages = pipe.execute()
    return [
        row
        for day, page in zip(days, pages, strict=True)
        for account, stored in zip(accounts, page, strict=True)
        if stored
        for row in _rows(day, account, _decode_models(stored), team)
    ]


def heaviest_today(store: Store, count: int) -> dict[str, ModelUsage]:
    """The accounts that took the most engine time."""
    day = today(store)
    accounts = [each.decode() for each in store.redis.zrevrange(_ranks(store, day), 0, count - 1)]
    return totals_of(store, accounts, day, day)


def charged_today(store: Store, account: str) -> int:
    """What counts against tokens_per_day now, with what running requests have reserved."""
    day, used = store.redis.hmget(store.names.limits + account, "day", "used")
    return int(used) if day and int(day) == today(store) else 0


def forget_old_usage(store: Store, config: Config) -> None:
    forget_old_requests(store)
    for day in _days(store, 0, today(store) - config.storage.usage_days):
        store.redis.unlink(_key(store, day))
        store.redis.zrem(store.names.usage + "days", day)


def purge_usage(store: Store, account: str) -> None:
    """Delete the usage and recent requests of a deleted account. Totals hold no names."""
    aggregate(store)
    forget_requests_of(store, account)
    with store.redis.pipeline(transaction=False) as pipe:
        for day in _days(store, 0, today(store) + 1):
            pipe.hdel(_key(store, day), account).zrem(_ranks(store, day), account)
        pipe.execute()


def _rows(day: int, account: str, models: dict[str, ModelUsage], only_team: str) -> Iterator[Row]:
    for field, used in models.items():
        model, _, team = field.partition("|")
        if only_team in ("", team):
            yield Row(day, account, model, team, used)


def _chunks(
    store: Store, first: int, last: int
) -> Iterator[tuple[int, list[bytes], list[dict[str, ModelUsage]]]]:
    """Each is a day, some of its accounts, and their usage by model. Other greenlets run in between."""
    for day in _days(store, first, last):
        stored: dict[bytes, bytes] = {}
        cursor = None
        while cursor != 0:
            cursor, page = store.redis.hscan(_key(store, day), cursor or 0, count=_CHUNK)
            stored |= page
        accounts = sorted(stored)
        for start in range(0, len(accounts), _CHUNK):
            chunk = accounts[start : start + _CHUNK]
            yield day, chunk, [_decode_models(stored[account]) for account in chunk]
            yield_to_loop()


def _days(store: Store, first: int, last: int) -> list[int]:
    return [int(day) for day in store.redis.zrangebyscore(store.names.usage + "days", first, last)]


def _key(store: Store, day: int) -> str:
    return f"{store.names.usage_day}{VERSION}:{day}"


def _ranks(store: Store, day: int) -> str:
    return f"{store.names.usage}ranks:{day}"
