"""Moving the ledger's entries into the usage, the totals, the series and the recent requests.

Any number of processes may fold at once. Each reads a batch and adds it up by itself; the step that
writes the sums also removes the batch, and does nothing if the batch has gone. So a process may die at any
point, and no entry is lost or counted twice.
"""

import logging
import time
from collections import defaultdict

import msgspec
from msgspec import Struct, structs

from llm_server.pacing import give_way
from llm_server.store.accounts import ANONYMOUS
from llm_server.store.connection import Store
from llm_server.store.ledger import Entry
from llm_server.store.tally import Counters, Speed, Tally, Used

log = logging.getLogger(__name__)

VERSION = 1  # of the stored usage and totals
BATCH = 500  # entries in one step, which holds Redis and this process for a few milliseconds
PATIENCE_SECONDS = 5  # a reader does not wait longer for a backlog to be folded
RECENT = 500
RECENT_MS = 86_400_000


class Span(Struct, frozen=True, array_like=True):
    step: int  # milliseconds
    points: int


SPANS = {
    "5m": Span(5000, 60),
    "hour": Span(30_000, 120),
    "day": Span(600_000, 144),
    "month": Span(21_600_000, 120),
}

_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_speed = msgspec.json.Decoder(Speed).decode
_SPANS_JSON = msgspec.json.encode(list(SPANS.values()))


class Sums(Struct):
    """All that one batch adds, as lua/fold.lua takes it."""

    totals: Counters  # "model|counter" -> amount
    series: list[tuple[Span, int, Counters]]  # the middle one is the start of a step
    usage: list[tuple[int, str, str, Used]]  # day, account, model
    speeds: dict[str, Speed]
    recent: list[tuple[int, str, str]]  # time, account, Entry
    version: int = VERSION
    anonymous: str = ANONYMOUS
    most_recent: int = RECENT
    recent_ms: int = RECENT_MS


def fold(store: Store) -> None:
    """Fold all that the ledger holds now."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        batch = store.redis.lrange(store.names.ledger, 0, BATCH - 1)
        if not batch:
            return
        # Later entries would push these out of the recent requests at once.
        overtaken = len(batch) == BATCH and store.redis.llen(store.names.ledger) >= BATCH + RECENT
        sums = msgspec.json.encode(_sums(batch, speeds(store), overtaken))
        if store.run("fold", len(batch), batch[0], batch[-1], sums) and len(batch) < BATCH:
            return
        give_way()


def sample(store: Store, estimated_wait_ms: int) -> bool:
    """Note the state of the queue in the series. Returns whether the ledger has anything to fold."""
    return bool(store.run("sample", _SPANS_JSON, estimated_wait_ms))


def speeds(store: Store) -> dict[str, Speed]:
    stored = store.redis.hgetall(store.names.speeds)
    return {backend.decode(): _decode_speed(speed) for backend, speed in stored.items()}


def _sums(batch: list[bytes], known: dict[str, Speed], overtaken: bool) -> Sums:
    tally, recent = Tally(known), []
    for stored in batch:
        try:
            entry = _decode_entry(stored)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Left in place, it would stop all that comes after it from being counted.
            log.error("dropped a ledger entry that cannot be read: %s", error)
            continue
        tally.add(entry)
        if overtaken:
            continue
        if entry.account.startswith(ANONYMOUS):
            entry = structs.replace(entry, account=ANONYMOUS)
            stored = msgspec.json.encode(entry)
        recent.append((entry.at, entry.account, stored.decode()))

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
        [(*step, counters) for step, counters in series.items()],
        [(*whose, used) for whose, used in tally.usage.items() if whose[1]],
        tally.speeds,
        recent,
    )
