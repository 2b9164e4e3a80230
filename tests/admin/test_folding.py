import random
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from llm_server.config import Config, ServerConfig, StorageConfig
from llm_server.store import folding
from llm_server.store.accounts import ANONYMOUS, Accounts
from llm_server.store.connection import connect
from llm_server.store.folding import fold
from llm_server.store.ledger import Entry
from llm_server.store.tally import Used
from llm_server.store.usage import (
    forget_old_usage,
    heaviest_today,
    purge_usage,
    recent_requests,
    today,
    total,
    usage_rows,
)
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
    return Entry(f"req_{secrets.token_hex(12)}", at, account, "", "chat", **usual | fields)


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
    fold(store)
    push(store, entry(engine_ms=2, cached_tokens=4), entry(status=502), entry(status=499))
    fold(store)
    day = today(store)
    assert rows(store) == [
        (day - 1, "ada", "chat", Used(1, 0, 0, 10, 3)),
        (day, "ada", "chat", Used(4, 1, 0, 20, 6, 4, unfinished_tokens=26, engine_ms=42)),
        (day, "bob", "chat", Used(1, 0, 1, 10, 3)),
    ]
    assert list(heaviest_today(store, 5)) == ["ada", "bob"]


def test_folders_that_race_count_each_entry_once(store):
    def work(_):
        for _ in range(20):
            push(store, *[entry() for _ in range(50)])
            fold(store)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert total(row[3] for row in rows(store)).requests == 4000
    assert store.redis.hget(store.names.totals, "chat|prompt_tokens") == b"40000"


def test_folder_that_is_killed_loses_and_doubles_nothing(store):
    push(store, *[entry() for _ in range(12_000)])
    script = (
        "import sys; from llm_server.config import ServerConfig;"
        "from llm_server.store import connection, folding;"
        "folding.BATCH = 5;"
        "folding.fold(connection.connect(ServerConfig(redis_url=sys.argv[1], redis_prefix=sys.argv[2])))"
    )
    command = [sys.executable, "-c", script, store.server.redis_url, store.server.redis_prefix]
    with subprocess.Popen(command) as one, subprocess.Popen(command) as other:
        wait_until(lambda: store.redis.llen(store.names.ledger) < 11_500)
        one.send_signal(signal.SIGKILL)
        other.send_signal(signal.SIGKILL)
    assert store.redis.llen(store.names.ledger) > 0
    while store.redis.llen(store.names.ledger):
        fold(store)
    assert total(row[3] for row in rows(store)).requests == 12_000


def test_full_redis_still_folds(tmp_path):
    with redis_server(tmp_path) as server:
        store = open_store(server.url)
        push(store, entry(), entry())
        store.redis.config_set("maxmemory", 1)
        fold(store)
        assert rows(store)[0][3].requests == 2
        store.close()


def test_unreadable_entry_does_not_hold_up_the_rest(store):
    store.redis.rpush(store.names.ledger, b"[1,", b'["\xff"]')
    push(store, entry())
    fold(store)
    assert rows(store)[0][3].requests == 1


def test_callers_without_a_key_are_one_account_with_no_address(store):
    push(store, entry(f"{ANONYMOUS} 192.0.2.1"), entry(f"{ANONYMOUS} 192.0.2.2"))
    fold(store)
    assert [(row[1], row[3].requests) for row in rows(store)] == [(ANONYMOUS, 2)]
    assert "192.0.2" not in str(everything(store))


def test_only_usage_and_totals_stay_for_ever(store):
    before = set(everything(store))
    chance = random.Random(1)
    push(store, *[entry(wait_ms=chance.randrange(10**6), days_ago=number % 40) for number in range(1200)])
    fold(store)
    lasting = {key.decode() for key in set(everything(store)) - before if store.redis.ttl(key) == -1}
    assert {key for key in lasting if not key.startswith(store.names.usage_day)} == {
        store.names.totals,
        store.names.usage + "days",
    }
    push(store, *[entry() for _ in range(1200)])
    fold(store)
    assert len(recent_requests(store)) == folding.RECENT


def test_usage_older_than_usage_days_is_forgotten(store):
    push(store, *[entry(days_ago=days) for days in range(5)])
    fold(store)
    forget_old_usage(store, Config(storage=StorageConfig(usage_days=2)))
    assert [today(store) - row[0] for row in rows(store)] == [1, 0]
    assert len(store.redis.keys(store.names.usage_day + "*")) == 2


def test_purged_account_leaves_no_trace_even_by_requests_that_end_later(store):
    Accounts(store).create("purged-one")
    push(store, entry("purged-one"), entry("purged-one", days_ago=3), entry("bob"))
    fold(store)
    with Accounts(store).deleting("purged-one"):
        purge_usage(store, "purged-one")
    push(store, entry("purged-one", status=401))
    fold(store)
    assert "purged-one" not in str(everything(store))
    assert [row[1] for row in rows(store)] == ["bob"]
