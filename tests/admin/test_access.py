import re
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import flask
import pytest
import requests

from llm_server.accounts import sessions
from llm_server.accounts.keys import digest
from llm_server.admin.routes import blueprint
from tests.support.parts import redis_server, wait_until


def guarded_routes():
    """Every route there is, so that a new one cannot be left open."""
    app = flask.Flask("routes", static_folder=None)
    app.extensions["llm_server"] = Mock()
    app.register_blueprint(blueprint)
    return [
        (method, re.sub(r"<\w+>", "x", re.sub(r"<any\((\w+).*?>", r"\1", rule.rule)))
        for rule in app.url_map.iter_rules()
        if rule.rule.startswith(("/admin/api/", "/metrics")) and rule.rule != "/admin/api/session"
        for method in sorted(rule.methods - {"HEAD", "OPTIONS"})
    ]


def attempt(gateway, key, **options):
    return gateway.post("/admin/api/session", {"key": key}, key="", **options)


@pytest.fixture
def browser_of(gateway):
    """Signs in, and gives a function that calls as that browser would."""

    def sign_in(key):
        reply = attempt(gateway, key)
        token = {"x-csrf-token": reply.json()["csrf_token"]}
        return lambda method, path, headers=token, **options: gateway.request(
            method, path, key="", cookies=reply.cookies, headers=headers, **options
        )

    yield sign_in
    gateway.store.redis.delete(gateway.store.names.sign_ins + digest("127.0.0.1"))


def test_every_route_needs_an_admin_key(gateway):
    routes = guarded_routes()
    assert len(routes) > 15
    for method, path in routes:
        statuses = [
            gateway.request(method, path, key=key).status_code for key in ("", "sk-wrong", gateway.key)
        ]
        assert statuses == [401, 401, 403], path


def test_read_only_key_sees_all_and_changes_nothing(gateway, browser_of, operator_of):
    onlooker = operator_of(gateway, "read-only")
    browser = browser_of(onlooker.key)
    for method, path in guarded_routes():
        by_cookie = [browser(method, path)] if path != "/metrics" else []
        for reply in (gateway.request(method, path, key=onlooker.key), *by_cookie):
            assert reply.status_code == (200 if method == "GET" else 403), path
            assert method == "GET" or reply.json()["error"]["code"] == "read_only_key"
    assert onlooker.actions() == []


def test_cookie_changes_nothing_without_its_own_csrf_token(admin, browser_of):
    browser = browser_of(admin.key)
    another = browser_of(admin.key)("GET", "/admin/api/session").json()["csrf_token"]
    changes = [route for route in guarded_routes() if route[0] != "GET"]
    for method, path in [*changes, ("DELETE", "/admin/api/session")]:
        for headers in ({}, {"x-csrf-token": another}, {"x-csrf-token": "é"}):
            assert browser(method, path, headers).json()["error"]["code"] == "csrf_token"
    assert browser("POST", "/admin/api/keys", json={"name": "made-by-cookie"}).status_code == 201


def test_cookie_is_closed_to_scripts_and_other_sites_and_is_not_stored(gateway, admin):
    reply = attempt(gateway, f" {admin.key}\n")
    cookie = reply.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie and "Secure" not in cookie
    assert admin.key not in cookie
    stored = gateway.store.redis.zrange(gateway.store.names.session + admin.record.id, 0, -1)
    assert len(stored) == 1 and stored[0].decode() not in cookie
    over_tls = attempt(gateway, admin.key, headers={"origin": "https://llm.example"})
    assert "Secure" in over_tls.headers["set-cookie"]
    assert "access-control-allow-origin" not in over_tls.headers
    assert (
        "Secure" in attempt(gateway, admin.key, headers={"x-forwarded-proto": "https"}).headers["set-cookie"]
    )


def test_form_of_another_site_cannot_sign_in(gateway, admin):
    body = f'{{"key": "{admin.key}"}}'
    reply = requests.post(f"{gateway.url}/admin/api/session", body, headers={"content-type": "text/plain"})
    assert reply.status_code == 415


def test_name_or_id_is_no_key(gateway, admin, browser_of):
    for text in (admin.name, admin.record.id):
        assert attempt(gateway, text).status_code == 401
        assert gateway.get("/admin/api/stats", key=text).status_code == 401


def test_session_ends_by_signing_out_and_with_its_key(gateway, admin, browser_of):
    leaves, stays = browser_of(admin.key), browser_of(admin.key)
    leaves("DELETE", "/admin/api/session")
    assert [each("GET", "/admin/api/log").status_code for each in (leaves, stays)] == [401, 200]
    gateway.accounts.revoke(admin.record.id)
    assert stays("GET", "/admin/api/log").status_code == 401


def test_session_ends_when_its_key_expires(gateway, browser_of):
    key = gateway.new_key(role="admin", expires=int(time.time()) + 3)
    browser = browser_of(key)
    wait_until(lambda: browser("GET", "/admin/api/log").status_code == 401)
    assert gateway.get("/admin/api/log", key=key).status_code == 401


def test_failed_sign_ins_are_limited_even_all_at_once(gateway, admin, browser_of):
    browser = browser_of(admin.key)
    for _ in range(sessions.ATTEMPTS + 2):
        assert attempt(gateway, admin.key).status_code == 200
    with ThreadPoolExecutor(10) as pool:
        statuses = sorted(pool.map(lambda _: attempt(gateway, "sk-wrong").status_code, range(30)))
    assert statuses == [401] * sessions.ATTEMPTS + [429] * 20
    refused = attempt(gateway, admin.key, headers={"x-forwarded-for": "192.0.2.9"})
    assert refused.status_code == 429 and 0 < int(refused.headers["retry-after"]) <= sessions.ATTEMPT_SECONDS
    assert browser("GET", "/admin/api/log").ok and gateway.get("/metrics", key=admin.key).ok


def test_operator_whose_tier_has_gone_can_put_it_right(gateway, admin):
    gateway.accounts.update(admin.name, tier="gone")
    assert (
        admin.call("PATCH", "accounts", {"name": admin.name, "tier": "default"}).json()["tier"] == "default"
    )


def test_pages_have_a_strict_policy_and_data_is_not_cached(gateway, admin):
    for path in ("/", "/admin", "/admin/", "/admin/api/stats"):
        headers = gateway.get(path, key=admin.key).headers
        assert headers["content-security-policy"].startswith("default-src 'none'")
        assert "unsafe" not in headers["content-security-policy"]
        assert headers["cache-control"] == "no-store"


def test_operator_can_sign_in_look_and_clear_while_redis_is_full(start_gateway, operator_of, tmp_path):
    with redis_server(tmp_path) as server:
        gateway = start_gateway(redis=server.url)
        admin = operator_of(gateway)
        gateway.chat(temperature=0)
        gateway.store.redis.config_set("maxmemory", 1)
        assert attempt(gateway, admin.key).status_code == 200
        for method, path in guarded_routes():
            assert method != "GET" or gateway.get(path, key=admin.key).status_code == 200, path
        assert admin.call("DELETE", "caches/response").json() == {"cleared": 1}
        assert admin.actions()[-1] == ("clear_cache", "response")
