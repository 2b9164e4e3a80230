import random
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from llm_server.accounts.keys import Accounts
from llm_server.config import ANONYMOUS, Config, ServerConfig, StorageConfig
from llm_server.store.connection import connect
from llm_server.usage import aggregation
from llm_server.usage.aggregation import aggregate
from llm_server.usage.daily import (
    forget_old_usage,
    heaviest_today,
    purge_usage,
    today,
    total,
    usage_rows,
)
from llm_server.usage.ledger import LedgerEntry
from llm_server.usage.recent import recent_requests
from llm_server.usage.tally import ModelUsage
from tests.support.parts import redis_server, wait_until

DAY_MS = 86_400_000


def open_store(url):
    store = connect(ServerConfig(redis_url=url, redis_prefix=f"f{secrets.token_hex(4)}:"))
    for name in ("ada", "bob"):
        Accounts(store).create(name)
    return store


@pytest.fixture
def store(redis_url):
    store = open_store(redis_url)
    yield store
    store.close()


def entry(account="ada", days_ago=0, **fields):
    usual = {"status": 200, "cache": "miss", "prompt_tokens": 10, "completion_tokens": 3, "backend": "b"}
    at = int(time.time() * 1000) - days_ago * DAY_MS
    return LedgerEntry(f"req_{secrets.token_hex(12)}", at, account, "", "chat", **usual | fields)


def push(store, *entries):
    store.redis.rpush(store.names.ledger, *map(msgspec.json.encode, entries))


def rows(store):
    return list(usage_rows(store, 0, today(store)))


def everything(store):
    keys = store.redis.keys(store.server.redis_prefix + "*")
    readers = {b"hash": "HGETALL", b"string": "GET", b"set": "SMEMBERS"}
    return {
        key: store.redis.execute_command(readers[kind], key)
        if (kind := store.redis.type(key)) in readers
        else store.redis.zrange(key, 0, -1)
        for key in keys
    }


def test_usage_is_kept_by_day_account_and_model(store):
    push(store, entry(engine_ms=40), entry(days_ago=1), entry("bob", cache="hit", engine_ms=99))
    aggregate(store)
    push(store, entry(engine_ms=2, cached_tokens=4), entry(status=502), entry(status=499))
    aggregate(store)
    day = today(store)
    assert rows(store) == [
        (day - 1, "ada", "chat", "", ModelUsage(1, 0, 0, 10, 3)),
        (day, "ada", "chat", "", ModelUsage(4, 1, 0, 20, 6, 4, unfinished_tokens=26, engine_ms=42)),
        (day, "bob", "chat", "", ModelUsage(1, 0, 1, 10, 3)),
    ]
    assert list(heaviest_today(store, 5)) == ["ada", "bob"]


@pytest.mark.slow
def test_folders_that_race_count_each_entry_once(store):
    def work(_):
        for _ in range(20):
            push(store, *[entry() for _ in range(50)])
            aggregate(store)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert total(row.used for row in rows(store)).requests == 4000
    assert store.redis.hget(store.names.totals, "chat|prompt_tokens") == b"40000"


@pytest.mark.slow
def test_aggregator_that_is_killed_loses_and_doubles_nothing(store):
    push(store, *[entry() for _ in range(12_000)])
    script = (
        "import sys; from llm_server.config import ServerConfig;"
        "from llm_server.store import connection; from llm_server.usage import aggregation;"
        "aggregation.BATCH = 5;"
        "server = ServerConfig(redis_url=sys.argv[1], redis_prefix=sys.argv[2]);"
        "aggregation.aggregate(connection.connect(server))"
    )
    command = [sys.executable, "-c", script, store.server.redis_url, store.server.redis_prefix]
    with subprocess.Popen(command) as one, subprocess.Popen(command) as other:
        wait_until(lambda: store.redis.llen(store.names.ledger) < 11_500)
        one.send_signal(signal.SIGKILL)
        other.send_signal(signal.SIGKILL)
    assert store.redis.llen(store.names.ledger) > 0
    while store.redis.llen(store.names.ledger):
        aggregate(store)
    assert total(row.used for row in rows(store)).requests == 12_000


def test_full_redis_still_aggregates(tmp_path):
    with redis_server(tmp_path) as server:
        store = open_store(server.url)
        push(store, entry(), entry())
        store.redis.config_set("maxmemory", 1)
        aggregate(store)
        assert rows(store)[0].used.requests == 2
        store.close()


def test_unreadable_entry_does_not_hold_up_the_rest(store):
    store.redis.rpush(store.names.ledger, b"[1,", b'["\xff"]')
    push(store, entry())
    aggregate(store)
    assert rows(store)[0].used.requests == 1


def test_callers_without_a_key_are_one_account_with_no_address(store):
    push(store, entry(f"{ANONYMOUS} 192.0.2.1"), entry(f"{ANONYMOUS} 192.0.2.2"))
    aggregate(store)
    assert [(row[1], row.used.requests) for row in rows(store)] == [(ANONYMOUS, 2)]
    assert "192.0.2" not in str(everything(store))


@pytest.mark.slow
def test_only_usage_and_totals_stay_for_ever(store):
    before = set(everything(store))
    chance = random.Random(1)
    push(store, *[entry(wait_ms=chance.randrange(10**6), days_ago=number % 40) for number in range(1200)])
    aggregate(store)
    lasting = {key.decode() for key in set(everything(store)) - before if store.redis.ttl(key) == -1}
    assert {key for key in lasting if not key.startswith(store.names.usage_day)} == {
        store.names.totals,
        store.names.usage + "days",
    }
    push(store, *[entry() for _ in range(1200)])
    aggregate(store)
    assert len(recent_requests(store)) == aggregation.RECENT


@pytest.mark.slow
def test_no_flood_pushes_out_a_failure_of_another_kind_or_account(store):
    rare = [entry(status=502), entry(status=400), entry("bob", status=429)]
    push(store, *rare)
    for flood in ({}, {"status": 429}, {"account": "", "status": 401}, {"status": 400, "route": "GET /"}):
        push(store, *[entry(**flood) for _ in range(2100)])
        aggregate(store)
    push(store, newest := entry(status=429, days_ago=-1))
    aggregate(store)
    kept = recent_requests(store)
    assert {*rare, newest} <= set(kept)
    assert len(kept) == aggregation.RECENT + sum(aggregation.FAILURE_LOGS.values())


def test_full_log_of_single_failures_drops_the_oldest(store, monkeypatch):
    monkeypatch.setitem(aggregation.FAILURE_LOGS, "accounts", 2)
    failures = [entry(status=status, days_ago=days) for status, days in ((502, 0), (400, 3), (429, 2))]
    push(store, *failures)
    aggregate(store)
    assert recent_requests(store) == [failures[0], failures[2]]
    forget_old_usage(store, Config())
    assert recent_requests(store) == failures[:1]


def test_entry_of_the_release_is_still_counted_and_listed(store):
    fields = ["req_1", int(time.time() * 1000), "ada", "", "chat", 502, "engine_error", "miss"]
    push(store, [*fields, 0, -1, 5, 5, 0, 0, 0, 0, "", "b"])
    aggregate(store)
    assert rows(store)[0].used.errors == 1
    assert [(each.code, each.message) for each in recent_requests(store)] == [("engine_error", "")]


def test_usage_older_than_usage_days_is_forgotten(store):
    push(store, *[entry(days_ago=days) for days in range(5)])
    aggregate(store)
    forget_old_usage(store, Config(storage=StorageConfig(usage_days=2)))
    assert [today(store) - row[0] for row in rows(store)] == [1, 0]
    assert len(store.redis.keys(store.names.usage_day + "*")) == 2


def test_purged_account_leaves_no_trace_even_by_requests_that_end_later(store):
    Accounts(store).create("purged-one")
    push(store, entry("purged-one"), entry("purged-one", days_ago=3), entry("bob"))
    push(
        store, entry("purged-one", status=502), entry("purged-one", status=404, route="GET /", counted=False)
    )
    aggregate(store)
    with Accounts(store).deleting("purged-one"):
        purge_usage(store, "purged-one")
    push(store, entry("purged-one", status=401))
    aggregate(store)
    assert "purged-one" not in str(everything(store))
    assert [row[1] for row in rows(store)] == ["bob"]
