import random
from statistics import quantiles

import pytest

from llm_server.usage.ledger import LedgerEntry
from llm_server.usage.stats import Pausing, added, stats_of
from llm_server.usage.tally import LedgerTally


def figures(*entries):
    tally = LedgerTally({})
    for fields in entries:
        usual = {"status": 200, "cache": "miss", "backend": "b"}
        tally.add(LedgerEntry("req", 0, "ada", "key", "chat", **usual | fields))
    return stats_of(added(tally.counters.values()))


@pytest.mark.parametrize("median_ms", [40, 900, 20_000])
def test_percentiles_are_near_the_true_ones(median_ms):
    chance = random.Random(median_ms)
    waits = [round(median_ms * chance.lognormvariate(0, 1)) for _ in range(2000)]
    found, true = figures(*[{"wait_ms": wait} for wait in waits]).wait_seconds, quantiles(waits, n=20)
    assert (found.p50, found.p95) == pytest.approx((true[9] / 1000, true[18] / 1000), rel=0.06)


def test_no_wait_is_zero_and_no_request_is_unknown():
    assert figures({}).wait_seconds.p95 == 0
    assert figures({}).first_token_seconds.p95 is None
    assert figures({"cache": "hit"}, {"status": 429, "cache": ""}).wait_seconds.p50 is None


def test_pauses_of_a_shared_reply_count_once_and_those_of_an_abandoned_one_count_too():
    paused = {"pauses": 2, "paused_ms": 3000, "resume_ms": 40}
    result = figures({}, paused, paused | {"cache": "shared"}, paused | {"status": 499})
    assert result.pausing == Pausing(requests=2, pauses=4, paused_seconds=6, resume_seconds=0.08)


def test_each_saving_goes_to_one_cache():
    reused = {"prompt_tokens": 1000, "cached_tokens": 900}
    result = figures(
        {"prompt_tokens": 1000, "prefill_ms": 2000, "engine_ms": 2500},
        reused | {"prefill_ms": 200},
        reused | {"prefill_ms": 700, "reuse": "saved"},
        reused | {"prefill_ms": 3000, "reuse": "document"},
        reused | {"cache": "hit", "completion_tokens": 5, "engine_ms": 800, "backend": ""},
        reused | {"cache": "shared", "completion_tokens": 7, "engine_ms": 600},
    )
    assert {kind: (saved.tokens, saved.engine_seconds) for kind, saved in result.saved.items()} == {
        "slot": (900, 1.8),
        "saved": (900, 1.3),
        "document": (900, 0),  # restoring took longer than reading would have
        "response": (1005, 0.8),
        "shared": (1007, 0.6),
    }
    assert (result.engine_seconds, result.saved["saved"].hit_rate) == (2.5, 0.25)
