import csv
import io
import time

import msgspec
import pytest

from llm_server.accounts.keys import Account, KeyRecord
from llm_server.usage.ledger import LedgerEntry
from tests.support.parts import wait_until


def test_key_is_created_changed_and_revoked_and_all_of_it_is_logged(gateway, admin):
    name = "../Zoë & Co"
    made = admin.call("POST", "keys", {"name": name, "models": ["chat"], "expires_in_days": 2}).json()
    assert gateway.chat(key=made["secret"]).status_code == 200
    (listed,) = admin.get("keys", search="ZOË &")["accounts"]
    assert (listed["name"], listed["models"], listed["usage"]["requests"]) == (name, ["chat"], 1)
    assert listed["keys"][0]["expires"] == pytest.approx(time.time() + 2 * 86400, abs=120)
    assert admin.get("keys", search=made["id"])["accounts"] == [listed]

    assert admin.call("PATCH", "accounts", {"name": name, "models": []}).json()["models"] == []
    assert admin.call("DELETE", f"keys/{made['id']}").ok
    assert gateway.chat(key=made["secret"]).status_code == 401
    assert admin.actions() == [("create_key", name), ("change_account", name), ("revoke_key", name)]
    assert made["secret"] not in str([listed, admin.get("log"), gateway.logs()])


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "param"),
    [
        ("POST", "keys", {"name": "x", "tier": "gold"}, 400, "tier"),
        ("POST", "keys", {"name": "x", "models": ["gpt"]}, 400, "models"),
        ("POST", "keys", {"name": "x", "role": "root"}, 400, "role"),
        ("POST", "keys", {"name": "x", "expires_in_days": 0}, 400, "expires_in_days"),
        ("POST", "keys", {"name": "x", "teir": "default"}, 400, None),
        ("POST", "keys", {"name": "a\nb"}, 400, "name"),
        ("POST", "keys", {}, 400, "name"),
        ("PATCH", "accounts", {"name": "tester"}, 400, None),
        ("PATCH", "accounts", {"name": "tester", "tier": ""}, 400, "tier"),
        ("PATCH", "accounts", {"name": "nobody", "tier": "default"}, 404, "name"),
        ("DELETE", "keys/tester", None, 404, None),
        ("DELETE", "queue/nothing", None, 404, None),
        ("POST", "queue/cancel", {"account": ""}, 400, "account"),
        ("POST", "queue/cancel", {}, 400, "account"),
        ("POST", "backends/nothing/drain", None, 404, None),
        ("GET", "keys?limit=100000", None, 400, "limit"),
        ("GET", "usage?from=yesterday", None, 400, "from"),
        ("GET", "usage.csv?from=2030-01-02&to=2030-01-01", None, 400, "from"),
        ("GET", "stats?span=year", None, 400, "span"),
        ("POST", "playground", {"messages": []}, 400, "messages"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(admin, method, path, body, status, param):
    reply = admin.call(method, path, body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert admin.actions() == []


def test_names_stay_text_in_the_csv(gateway, admin):
    names = {"=1+1": "'=1+1", "@sum": "'@sum", "-2": "'-2", 'a,"b"': 'a,"b"', "<script>": "<script>"}
    used = {cell: gateway.chat(key=gateway.new_key(name)).json()["usage"] for name, cell in names.items()}
    rows = {row["account"]: row for row in csv.DictReader(io.StringIO(admin.call("GET", "usage.csv").text))}
    for cell, usage in used.items():
        assert (rows[cell]["model"], int(rows[cell]["prompt_tokens"])) == ("chat", usage["prompt_tokens"])


def test_ten_thousand_keys_are_paged_searched_and_exported(start_gateway, operator_of):
    gateway = start_gateway()
    admin, redis, names, encode = (
        operator_of(gateway),
        gateway.store.redis,
        gateway.store.names,
        msgspec.json.encode,
    )
    metrics_before = gateway.get("/metrics", key=admin.key).text
    now, people = int(time.time()), [f"person-{number:05}" for number in range(10_000)]
    redis.mset({names.account + name: encode(Account(name)) for name in people})
    redis.mset(
        {names.key + name: encode(KeyRecord(f"key_{name}", name, "user", "", now, 0)) for name in people}
    )
    redis.zadd(names.accounts, dict.fromkeys(people, 0))
    redis.hset(names.key_ids, mapping={f"key_{name}": name for name in people})
    with redis.pipeline(transaction=False) as pipe:
        for name in people:
            pipe.sadd(names.account_keys + name, f"key_{name}")
        pipe.execute()
    entries = [
        LedgerEntry(f"req_{name}", now * 1000, name, "", "chat", 200, prompt_tokens=number)
        for number, name in enumerate(people)
    ]
    redis.rpush(names.ledger, *map(encode, entries))
    wait_until(lambda: not redis.llen(names.ledger))

    page = admin.get("keys", offset=5001)
    assert (page["count"], page["key_count"]) == (10_002, 10_002)
    assert [each["name"] for each in page["accounts"]] == people[5000:5050]
    (found,) = admin.get("keys", search="09876")["accounts"]
    assert (found["keys"][0]["id"], found["usage"]["prompt_tokens"]) == ("key_person-09876", 9876)
    usage = admin.get("usage")
    assert (usage["count"], usage["total"]["prompt_tokens"]) == (10_000, sum(range(10_000)))
    assert [each["account"] for each in usage["accounts"]] == people[:-51:-1]
    assert len(admin.call("GET", "usage.csv").text.splitlines()) == 10_001
    assert len(admin.call("GET", "stats").content) < 50_000
    assert gateway.get("/metrics", key=admin.key).text.count("\n") == metrics_before.count("\n")
