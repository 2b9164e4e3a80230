"""Adding up ledger entries in memory, so that Redis is written once for a whole batch."""

from bisect import bisect_left
from collections import defaultdict

from msgspec import Struct

from llm_server.config import ANONYMOUS
from llm_server.usage.ledger import LedgerEntry

# The upper bounds of the histograms, in milliseconds. A counter is named by its bound.
BOUNDS = (
    *(0, 1, 2, 3, 4, 5, 6, 8),
    *(step * 10**power for power in range(5) for step in (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)),
)
TIMINGS = ("wait", "first_token", "duration")
SAVING_KINDS = ("response", "shared", "slot", "saved", "document")
GRAIN_MS = 5000  # every series' step is a multiple of this
CLIENT_LEFT = 499  # the status of a request whose client disconnected

_WAIT, _FIRST_TOKEN, _DURATION = ([f"{name}:{bound}" for bound in (*BOUNDS, "inf")] for name in TIMINGS)
_SAVINGS = {
    kind: (f"saved_requests:{kind}", f"saved_tokens:{kind}", f"saved_ms:{kind}") for kind in SAVING_KINDS
}
_DECAY = 0.98  # the weight that a backend's earlier speed keeps at each new request

Counters = defaultdict[str, int]


class ModelUsage(Struct, array_like=True, gc=False):
    """What an account used of a model. It is stored in this order, so new fields go at the end."""

    requests: int = 0
    errors: int = 0  # refused or failed
    cache_hits: int = 0  # answered from the response cache, or by an identical request in flight
    prompt_tokens: int = 0  # these three are the sums of the usage in whole replies
    completion_tokens: int = 0
    cached_tokens: int = 0
    unfinished_tokens: int = 0  # charged for replies that were cut short, which carry no usage
    engine_ms: int = 0


class Speed(Struct, array_like=True):
    """Exponentially decaying sums of a backend's prompt and completion tokens, and of their times."""

    read_tokens: float = 0
    read_ms: float = 0
    written_tokens: float = 0
    written_ms: float = 0


class LedgerTally:
    def __init__(self, speeds: dict[str, Speed]) -> None:
        self.speeds = defaultdict(Speed, speeds)
        self.counters: dict[tuple[int, str], Counters] = defaultdict(lambda: defaultdict(int))  # time, model
        self.usage: dict[tuple[int, str, str], ModelUsage] = defaultdict(ModelUsage)  # day, account, model

    def add(self, entry: LedgerEntry) -> None:
        counters = self.counters[entry.at - entry.at % GRAIN_MS, entry.model]
        used = self.usage[entry.at // 86_400_000, counted_as(entry.account), entry.model]
        reused = entry.cache == "hit" or entry.cache == "shared"
        counters[f"status:{entry.status}"] += 1
        used.requests += 1
        if entry.cache:
            counters[f"cache:{entry.cache}"] += 1
            if entry.cache != "hit":
                _count_timings(counters, entry)
        if entry.backend and not reused:
            counters["engine_ms"] += entry.engine_ms
            used.engine_ms += entry.engine_ms
            if entry.pauses:
                _count_pauses(counters, entry)

        tokens = entry.prompt_tokens + entry.completion_tokens
        if entry.status >= 400:
            used.errors += entry.status != CLIENT_LEFT
            used.unfinished_tokens += tokens
            counters["unfinished_tokens"] += tokens
            return
        counters["prompt_tokens"] += entry.prompt_tokens
        counters["completion_tokens"] += entry.completion_tokens
        counters["cached_tokens"] += entry.cached_tokens
        used.prompt_tokens += entry.prompt_tokens
        used.completion_tokens += entry.completion_tokens
        used.cached_tokens += entry.cached_tokens
        if reused:
            used.cache_hits += 1
            _count_saving(counters, "response" if entry.cache == "hit" else "shared", tokens, entry.engine_ms)
            return
        counters["generated"] += 1
        speed = self.speeds[entry.backend]
        if entry.cached_tokens:
            _count_saving(
                counters, entry.reuse or "slot", entry.cached_tokens, _prefill_ms_saved(speed, entry)
            )
        _update_speed(speed, entry)


def counted_as(account: str) -> str:
    """Callers without a key count as one account, so that their addresses are not stored."""
    return ANONYMOUS if account.startswith(ANONYMOUS) else account


def _count_timings(counters: Counters, entry: LedgerEntry) -> None:
    counters[_WAIT[bisect_left(BOUNDS, entry.wait_ms)]] += 1
    counters["wait_ms"] += entry.wait_ms
    if entry.first_token_ms >= 0:
        counters[_FIRST_TOKEN[bisect_left(BOUNDS, entry.first_token_ms)]] += 1
        counters["first_token_ms"] += entry.first_token_ms
    if entry.status < 400:
        counters[_DURATION[bisect_left(BOUNDS, entry.total_ms)]] += 1
        counters["duration_ms"] += entry.total_ms


def _count_pauses(counters: Counters, entry: LedgerEntry) -> None:
    counters["paused_requests"] += 1
    counters["pauses"] += entry.pauses
    counters["paused_ms"] += entry.paused_ms
    counters["resume_ms"] += entry.resume_ms


def _count_saving(counters: Counters, kind: str, tokens: int, ms: int) -> None:
    requests_field, tokens_field, ms_field = _SAVINGS[kind]
    counters[requests_field] += 1
    counters[tokens_field] += tokens
    counters[ms_field] += ms


def _prefill_ms_saved(speed: Speed, entry: LedgerEntry) -> int:
    """The estimated time for the whole prompt less the actual time, so a slow restore saves nothing."""
    ms_per_token = speed.read_ms / speed.read_tokens if speed.read_tokens else 0
    return round(
        max(0, min(entry.cached_tokens * ms_per_token, entry.prompt_tokens * ms_per_token - entry.prefill_ms))
    )


def _update_speed(speed: Speed, entry: LedgerEntry) -> None:
    # The time to the first token shows the prefill speed only if most of the prompt was not cached.
    if entry.prefill_ms and not entry.reuse and entry.cached_tokens * 2 < entry.prompt_tokens:
        speed.read_tokens = speed.read_tokens * _DECAY + entry.prompt_tokens - entry.cached_tokens
        speed.read_ms = speed.read_ms * _DECAY + entry.prefill_ms
    if entry.completion_tokens > 1:
        speed.written_tokens = speed.written_tokens * _DECAY + entry.completion_tokens - 1
        speed.written_ms = speed.written_ms * _DECAY + entry.engine_ms - entry.prefill_ms - entry.resume_ms
