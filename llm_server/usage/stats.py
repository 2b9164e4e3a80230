"""Reading the totals and the series that aggregation.py keeps."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.connection import Store
from llm_server.usage.aggregation import Span
from llm_server.usage.tally import BOUNDS, CLIENT_LEFT, SAVING_KINDS, Counters


class Saving(Struct, frozen=True):
    requests: int
    tokens: int
    engine_seconds: float
    hit_rate: float | None


class Percentiles(Struct, frozen=True):
    p50: float | None
    p95: float | None


class Pausing(Struct, frozen=True):
    requests: int  # that were paused at least once
    pauses: int
    paused_seconds: float
    resume_seconds: float  # what it cost: a part of the engine time


class Stats(Struct, frozen=True):
    requests: int
    succeeded: int
    errors: int  # refused and failed
    refused: int  # 4xx
    failed: int  # 5xx
    abandoned: int  # the client left
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    unfinished_tokens: int
    engine_seconds: float
    cache: dict[str, int]  # by x-cache
    saved: dict[str, Saving]
    pausing: Pausing
    wait_seconds: Percentiles
    first_token_seconds: Percentiles


class Step(Struct, frozen=True):
    start: int  # Unix time in milliseconds
    ms: int  # how much of it has passed
    counters: Counters


def totals_by_model(store: Store) -> dict[str, Counters]:
    """Requests that were refused before they had a model are under the empty name."""
    models: dict[str, Counters] = defaultdict(lambda: defaultdict(int))
    for field, amount in store.redis.hgetall(store.names.totals).items():
        model, bar, name = field.decode().partition("|")
        if bar:
            models[model][name] = int(amount)
    return dict(models)


def steps_of(store: Store, span: Span) -> list[Step]:
    """Oldest first, up to the step that is under way."""
    seconds, microseconds = store.redis.time()
    now = seconds * 1000 + microseconds // 1000
    starts = [now - now % span.step - back * span.step for back in reversed(range(span.points))]
    with store.redis.pipeline(transaction=False) as pipe:
        for start in starts:
            pipe.hgetall(f"{store.names.series}{span.step}:{start}")
        hashes = pipe.execute()
    yield_to_loop()
    return [
        Step(
            start,
            min(span.step, now - start),
            defaultdict(int, {k.decode(): int(v) for k, v in stored.items()}),
        )
        for start, stored in zip(starts, hashes, strict=True)
    ]


def added(parts: Iterable[Counters]) -> Counters:
    total: Counters = defaultdict(int)
    for counters in parts:
        for name, amount in counters.items():
            total[name] += amount
    return total


def labelled(counters: Counters, family: str) -> dict[str, int]:
    """The counters named "family:label", by label."""
    start = len(family) + 1
    return {name[start:]: amount for name, amount in counters.items() if name.startswith(f"{family}:")}


def outcomes(counters: Counters) -> dict[str, int]:
    counts = {"succeeded": 0, "refused": 0, "failed": 0, "abandoned": 0}
    for label, count in labelled(counters, "status").items():
        status = int(label)
        kind = "succeeded" if status < 400 else "refused" if status < 500 else "failed"
        counts["abandoned" if status == CLIENT_LEFT else kind] += count
    return counts


def percentiles(counters: Counters, timing: str) -> Percentiles:
    counts = [counters.get(f"{timing}:{bound}", 0) for bound in (*BOUNDS, "inf")]
    return Percentiles(_percentile(counts, 0.5), _percentile(counts, 0.95))


def stats_of(counters: Counters) -> Stats:
    by_outcome = outcomes(counters)
    cache = {result: counters[f"cache:{result}"] for result in ("hit", "shared", "miss", "bypass")}
    saved = {}
    for kind in SAVING_KINDS:
        whole_reply = kind in ("response", "shared")
        lookups = sum(cache.values()) - cache["bypass"] if whole_reply else counters["generated"]
        hits, tokens, ms = (counters[f"saved_{what}:{kind}"] for what in ("requests", "tokens", "ms"))
        saved[kind] = Saving(hits, tokens, ms / 1000, round(hits / lookups, 4) if lookups else None)
    return Stats(
        requests=sum(by_outcome.values()),
        errors=by_outcome["refused"] + by_outcome["failed"],
        succeeded=by_outcome["succeeded"],
        refused=by_outcome["refused"],
        failed=by_outcome["failed"],
        abandoned=by_outcome["abandoned"],
        prompt_tokens=counters["prompt_tokens"],
        completion_tokens=counters["completion_tokens"],
        cached_tokens=counters["cached_tokens"],
        unfinished_tokens=counters["unfinished_tokens"],
        engine_seconds=counters["engine_ms"] / 1000,
        cache=cache,
        saved=saved,
        pausing=Pausing(
            counters["paused_requests"],
            counters["pauses"],
            counters["paused_ms"] / 1000,
            counters["resume_ms"] / 1000,
        ),
        wait_seconds=percentiles(counters, "wait"),
        first_token_seconds=percentiles(counters, "first_token"),
    )


def _percentile(counts: list[int], share: float) -> float | None:
    """In seconds, taking the times in a bucket to be spread evenly."""
    rank, lower = sum(counts) * share, 0
    if not rank:
        return None
    for upper, count in zip(BOUNDS, counts, strict=False):
        if count >= rank:
            return math.ceil(lower + (upper - lower) * rank / count) / 1000
        rank, lower = rank - count, upper
    return lower / 1000
