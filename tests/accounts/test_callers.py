"""Every request is judged by its key and account as they are at that moment."""

import time

from tests.support.parts import wait_until


def used_key(gateway, *name, **settings):
    key = gateway.new_key(*name, **settings)
    assert gateway.chat(key=key).ok
    return key


def test_revoked_or_expired_key_gets_a_401_whatever_it_sends(gateway):
    for fields in ({}, {"n": -1}, {"model": "other"}):
        gateway.accounts.revoke(key := used_key(gateway))
        reply = gateway.chat(key=key, **fields)
        assert (reply.status_code, "x-ratelimit-reset-requests" in reply.headers) == (401, False)
    key = used_key(gateway, expires=(expires := int(time.time()) + 2))
    wait_until(lambda: time.time() > expires)
    assert "expired" in gateway.chat(key=key).json()["error"]["message"]


def test_change_to_the_account_counts_at_once_both_ways(gateway):
    key = used_key(gateway, "changing")
    gateway.accounts.update("changing", models=["another"])
    assert gateway.chat(key=key).status_code == 404
    gateway.accounts.update("changing", models=["chat"])
    assert gateway.chat(key=key).ok


def test_each_request_counts_once_across_keys_whether_it_is_good_or_bad(start_gateway):
    gateway = start_gateway(tiers={"six": {"requests_per_minute": 6}})
    one, two = (used_key(gateway, "shared", tier="six") for _ in range(2))
    replies = [gateway.chat(key=key, n=n) for key, n in ((one, 1), (two, -1), (one, 1), (two, 1), (one, 1))]
    assert [reply.status_code for reply in replies] == [200, 400, 200, 200, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == list("32100")
    assert gateway.chat(key=two, n=-1).status_code == 429
    assert len(gateway.engine.requests) == 5
    gateway.wait_idle()


def test_refusal_at_the_very_edge_of_the_limit_ends_when_the_limit_has_room(start_gateway):
    gateway = start_gateway(tiers={"many": {"requests_per_minute": 600}})
    key, limits = gateway.new_key("edge", tier="many"), gateway.store.names.limits + "edge"
    # A debt drains in fractions, and Lua writes this one as 599.
    gateway.store.redis.hset(limits, mapping={"requests": 599 + 1e-12, "requests_at": 10**15})
    assert gateway.chat(key=key).status_code == 429
    gateway.store.redis.delete(limits)
    assert gateway.chat(key=key).ok
