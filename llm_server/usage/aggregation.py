"""Moving the ledger's entries into the usage, the totals, the series and the recent requests.

Any number of processes may aggregate at once. Each reads a batch and adds it up by itself; the step that
writes the sums also removes the batch, and does nothing if the batch has gone. So a process may die at any
point, and no entry is lost or counted twice.
"""

import logging
import time
from collections import defaultdict

import msgspec
from msgspec import Struct, structs

from llm_server.config import ANONYMOUS
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script
from llm_server.usage.ledger import LedgerEntry
from llm_server.usage.tally import Counters, LedgerTally, ModelUsage, Speed

log = logging.getLogger(__name__)

VERSION = 1  # of the stored usage and totals
BATCH = 500  # entries in one step, which holds Redis and this process for a few milliseconds
TIME_LIMIT_SECONDS = 5  # for one call of `aggregate`, so that a backlog cannot stall a page
RECENT = 500  # how many successes are kept
FAILURE_LOGS = {"accounts": 2000, "strays": 500}  # and how many failures; see LedgerEntry.stray
RECENT_MS = 86_400_000  # and for how long


class Span(Struct, frozen=True):
    """The resolution and length of a time series."""

    step: int  # milliseconds
    points: int


SPANS = {
    "5m": Span(5000, 60),
    "hour": Span(30_000, 120),
    "day": Span(600_000, 144),
    "month": Span(21_600_000, 120),
}

_decode_entry = msgspec.json.Decoder(LedgerEntry).decode
_decode_speed = msgspec.json.Decoder(Speed).decode


class SeriesStep(Struct):
    span: Span
    start: int  # Unix time in milliseconds
    counters: Counters


class DailyUsage(Struct):
    day: int
    account: str
    model: str
    amounts: ModelUsage
    engine_ms: int  # by which accounts are ranked


class RecentRequest(Struct):
    at: int
    account: str
    entry: str  # a LedgerEntry, as JSON
    group: str = ""  # of a failure: those that displace one another


class Sums(Struct):
    """All that one batch of entries adds, as lua/aggregate.lua takes it."""

    totals: Counters  # "model|counter" -> amount
    series: list[SeriesStep]
    usage: list[DailyUsage]
    speeds: dict[str, Speed]
    recent: list[RecentRequest]  # successes
    failures: dict[str, list[RecentRequest]]  # by log
    max_failures: dict[str, int]
    version: int = VERSION
    anonymous: str = ANONYMOUS
    max_recent: int = RECENT
    recent_ms: int = RECENT_MS


class _Aggregated(Struct):
    applied: bool


class _Sampled(Struct):
    ledger_length: int


_AGGREGATE = Script("usage/lua/aggregate.lua", _Aggregated)
_SAMPLE_QUEUE = Script("usage/lua/sample_queue.lua", _Sampled)


def aggregate(store: Store) -> None:
    """Add all the entries that the ledger holds now to the aggregates."""
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    while time.monotonic() < deadline:
        batch = store.redis.lrange(store.names.ledger, 0, BATCH - 1)
        if not batch:
            return
        # Later entries would push these successes out of the recent requests at once.
        skip_recent = len(batch) == BATCH and store.redis.llen(store.names.ledger) >= BATCH + RECENT
        sums = _sums(batch, speeds(store), skip_recent)
        result = store.call(
            _AGGREGATE, count=len(batch), first=Blob(batch[0]), last=Blob(batch[-1]), sums=sums
        )
        if result.applied and len(batch) < BATCH:
            return
        yield_to_loop()


def sample_queue(store: Store, estimated_wait_ms: int) -> bool:
    """Record the state of the queue in the series. Returns whether the ledger has entries to aggregate."""
    return (
        store.call(
            _SAMPLE_QUEUE, spans=list(SPANS.values()), estimated_wait_ms=estimated_wait_ms
        ).ledger_length
        > 0
    )


def speeds(store: Store) -> dict[str, Speed]:
    stored = store.redis.hgetall(store.names.speeds)
    return {backend.decode(): _decode_speed(speed) for backend, speed in stored.items()}


def _sums(batch: list[bytes], known_speeds: dict[str, Speed], skip_recent: bool) -> Sums:
    tally, recent, failures = LedgerTally(known_speeds), [], defaultdict(list)
    for stored in batch:
        try:
            entry = _decode_entry(stored)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Left in place, it would stop all that comes after it from being counted.
            log.error("dropped a ledger entry that cannot be read: %s", error)
            continue
        if entry.counted:
            tally.add(entry)
        if skip_recent and entry.status < 400:
            continue
        if entry.account.startswith(ANONYMOUS):
            entry = structs.replace(entry, account=ANONYMOUS)
            stored = msgspec.json.encode(entry)
        request = RecentRequest(entry.at, entry.account, stored.decode())
        if entry.status < 400:
            recent.append(request)
        else:
            request.group = f"{entry.status} {entry.account!r}"
            failures["strays" if entry.stray else "accounts"].append(request)

    totals: Counters = defaultdict(int)
    series: dict[tuple[Span, int], Counters] = defaultdict(lambda: defaultdict(int))
    for (at, model), counters in tally.counters.items():
        steps = [series[span, at - at % span.step] for span in SPANS.values()]
        for name, amount in counters.items():
            totals[f"{model}|{name}"] += amount
            for step in steps:
                step[name] += amount
    return Sums(
        totals,
        [SeriesStep(span, start, counters) for (span, start), counters in series.items()],
        [
            DailyUsage(day, account, model, used, used.engine_ms)
            for (day, account, model), used in tally.usage.items()
            if account
        ],
        tally.speeds,
        recent,
        failures,
        FAILURE_LOGS,
    )
