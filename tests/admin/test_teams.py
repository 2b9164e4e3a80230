"""Teams, imports, suspension and extension through the admin API."""

import csv
import io
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_server.accounts.keys import Account
from tests.support.parts import wait_until


@pytest.fixture
def team(admin):
    name = f"=a|b/{secrets.token_hex(3)}"
    assert admin.call("POST", "teams", {"name": name, "weight": 2.5}).status_code == 201
    return name


def listed(admin, team):
    return next((each for each in admin.get("teams")["teams"] if each["name"] == team), None)


def test_usage_goes_by_team_and_stays_with_it_when_an_account_moves(gateway, admin, team):
    name = secrets.token_hex(4)
    key = admin.call("POST", "keys", {"name": name, "team": team}).json()["secret"]
    tokens = sum(
        gateway.chat(key=each).json()["usage"]["total_tokens"] for each in (key, gateway.new_key(team=team))
    )
    assert (listed(admin, team)["members"], listed(admin, team)["used"]) == (2, tokens)
    assert admin.get("keys", team=team)["count"] == 2
    assert admin.call("DELETE", "teams", params={"name": team}).json()["members"] == 2
    assert gateway.chat(key=key).ok and listed(admin, team) is None

    own = admin.get("usage", account=name)
    assert [(each["team"], each["requests"]) for each in own["teams"]] == [("", 1), (team, 1)]
    assert [(each["model"], each["requests"]) for each in own["models"]] == [("chat", 2)]
    used = admin.get("usage", team=team)
    assert [each["requests"] for each in used["accounts"]] == [1, 1]
    assert used["total"]["prompt_tokens"] + used["total"]["completion_tokens"] == tokens
    rows = csv.DictReader(io.StringIO(admin.call("GET", "usage.csv", params={"team": team}).text))
    assert [(row["model"], row["requests"], row["team"]) for row in rows] == [("chat", "1", f"'{team}")] * 2
    assert admin.actions() == [("create_team", team), ("create_key", name), ("delete_team", team)]


def test_budget_binds_every_member_from_the_next_request(gateway, admin, team):
    frontend = gateway.new_key(team=team, frontend=True)
    tokens = gateway.chat(key=gateway.new_key(team=team)).json()["usage"]["total_tokens"]
    changed = admin.call("PATCH", "teams", {"name": team, "budget": tokens}).json()
    assert (changed["weight"], changed["budget"]) == (2.5, tokens)
    refused = gateway.chat(key=frontend, headers={"x-end-user": "ann"})
    assert refused.status_code == 429 and team in refused.json()["error"]["message"]
    assert gateway.get("/stats/me", key=frontend).json()["team_budget"]["used"] == tokens
    assert gateway.chat().ok
    assert admin.call("PATCH", "teams", {"name": team, "budget": 10**13}).ok
    assert gateway.chat(key=frontend, headers={"x-end-user": "ann"}).ok


def test_job_carries_the_team_and_its_weight(gateway, team):
    redis, names = gateway.store.redis, gateway.store.names
    gateway.engine.hold()
    with ThreadPoolExecutor(1) as pool:
        try:
            reply = pool.submit(gateway.chat, key=gateway.new_key(team=team))
            wait_until(lambda: gateway.engine.running)
            (id,) = redis.zrange(names.leases, 0, -1)
            job = json.loads(redis.hget(names.job + id.decode(), "job"))
        finally:
            gateway.engine.release()
    assert reply.result().ok and (job["team"], job["team_weight"]) == (team, 2.5)


def test_account_is_approved_suspended_and_resumed(gateway, admin):
    name = secrets.token_hex(4)
    gateway.accounts.add(Account(name, state="pending", email=f"x{name}@example.org"))
    key = gateway.new_key(name, role="admin")
    assert admin.get("keys", state="pending", search=f"X{name}@")["count"] == 1
    assert admin.call("PATCH", "accounts", {"name": name, "state": "active"}).ok
    gateway.engine.hold()
    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(gateway.chat, key=key)
            wait_until(lambda: gateway.engine.running)
            assert admin.call("PATCH", "accounts", {"name": name, "state": "suspended"}).ok
            assert admin.call("PATCH", "accounts", {"name": name, "state": "approved"}).status_code == 400
            assert not running.result().ok
        finally:
            gateway.engine.release()
    for refused in (gateway.chat(key=key), gateway.get("/v1/models", key=key)):
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "account_suspended")
    assert admin.call("PATCH", "accounts", {"name": name, "state": "active"}).ok
    assert gateway.chat(key=key).ok
    assert admin.actions() == [(f"{verb}_account", name) for verb in ("approve", "suspend", "resume")]


def test_expired_key_is_extended(gateway, admin):
    secret, key = gateway.accounts.create(secrets.token_hex(4), expires=1)
    extended = admin.call("PATCH", f"keys/{key.id}", {"expires_in_days": 2}).json()
    assert extended["expires"] == pytest.approx(time.time() + 2 * 86400, abs=600)
    assert gateway.chat(key=secret).ok
    assert admin.call("PATCH", f"keys/{key.id}", {"expires_in_days": None}).json()["expires"] is None
    assert admin.actions() == [("extend_key", key.account)] * 2


def test_import_is_checked_then_made_and_no_key_is_logged(gateway, admin):
    def send(text, **params):
        return gateway.request("POST", "/admin/api/accounts/import", key=admin.key, data=text, params=params)

    name, old = secrets.token_hex(4), f"old-{secrets.token_hex(12)}"
    text = f"name;key\n{name};\n{name}-2;{old}\n"
    bad = send(f"name,tier\n{name},{old}\n")
    assert (bad.status_code, bad.json()["error"]["code"]) == (400, "invalid_csv")
    assert [row["secret"] for row in send(text, dry_run="true").json()["rows"]] == [None, None]
    assert gateway.accounts.account(name) is None
    new = send(text).json()["rows"][0]["secret"]
    assert gateway.chat(key=new).ok and gateway.chat(key=old).ok
    assert admin.actions() == [("import_accounts", "")]
    kept = str([admin.get("log"), admin.get("requests"), gateway.logs()])
    assert new not in kept and old not in kept


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "param"),
    [
        ("POST", "teams", {"name": "x", "weight": 0}, 400, "weight"),
        ("POST", "teams", {"name": "x", "budget": -1}, 400, "budget"),
        ("POST", "teams", {"name": "x", "period": "week"}, 400, "period"),
        ("POST", "teams", {"name": ""}, 400, "name"),
        ("PATCH", "teams", {"name": "x", "weight": 2}, 404, "name"),
        ("DELETE", "teams?name=x", None, 404, "name"),
        ("POST", "keys", {"name": "x", "team": "x"}, 400, "team"),
        ("POST", "keys", {"name": "x", "frontend": True, "role": "admin"}, 400, "frontend"),
        ("PATCH", "accounts", {"name": "tester", "email": "x"}, 400, "email"),
        ("PATCH", "keys/key_none", {"expires_in_days": 1}, 404, None),
        ("POST", "accounts/import?dryrun=true", None, 400, None),
    ],
)
def test_bad_input_is_named_and_changes_nothing(admin, method, path, body, status, param):
    reply = admin.call(method, path, body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert admin.actions() == []
