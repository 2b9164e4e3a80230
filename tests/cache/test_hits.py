"""A request that has been a cache hit stays one only while nothing that decides its reply has changed."""

import time

import pytest

from llm_server.cache.replies import clear_cache
from tests.support.parts import wait_until


def warmed(gateway, *messages, **fields):
    def ask(**more):
        return gateway.chat(*messages, temperature=0, **fields | more)

    assert [ask().headers["x-cache"] for _ in range(3)] == ["miss", "hit", "hit"]
    return ask


def test_repeat_has_the_same_reply_and_headers(gateway):
    history = [{"role": role, "content": "Some words. " * 30} for role in ("user", "assistant") * 30][:-1]
    first, second = (gateway.chat(history, temperature=0) for _ in range(2))
    third = gateway.chat(history, temperature=0)
    assert third.json()["id"] not in (first.json()["id"], second.json()["id"])
    assert third.json() | {"id": 0, "created": 0} == first.json() | {"id": 0, "created": 0}
    assert third.headers.keys() == second.headers.keys()
    assert third.headers["x-trimmed-messages"] == first.headers["x-trimmed-messages"] != "0"
    wait_until(lambda: third.headers["x-request-id"] in gateway.logs())


@pytest.mark.parametrize(("path", "field"), [("/v1/completions", "prompt"), ("/v1/embeddings", "input")])
def test_other_routes_repeat_too(gateway, path, field):
    body = {"model": "chat", field: "Hi", "temperature": 0, "echo": True}
    replies = [gateway.post(path, body).json() | {"id": 0, "created": 0} for _ in range(3)]
    assert replies[0] == replies[1] == replies[2]
    assert len(gateway.engine.requests) == 1


def test_repeat_sees_a_cleared_cache_and_cache_control(gateway):
    ask = warmed(gateway)
    assert ask(headers={"cache-control": "no-store"}).headers["x-cache"] == "bypass"
    clear_cache(gateway.store)
    assert ask().headers["x-cache"] == "miss"


def test_repeat_sees_a_changed_account_and_a_revoked_or_expired_key(gateway):
    expires = int(time.time()) + 5
    expiring = warmed(gateway, key=gateway.new_key(expires=expires))
    ask = warmed(gateway, key=(key := gateway.new_key("repeater")))
    gateway.accounts.update("repeater", models=["another"])
    assert ask().status_code == 404
    gateway.accounts.revoke(key)
    assert ask().status_code == 401
    wait_until(lambda: expiring().status_code == 401, interval=0.2)


def test_repeat_counts_once_against_the_limit_and_sees_new_settings_and_weights(start_gateway):
    gateway = start_gateway(tiers={"five": {"requests_per_minute": 5}})
    ask = warmed(gateway, key=gateway.new_key(tier="five"))
    clear_cache(gateway.store)
    assert [ask().status_code for _ in range(3)] == [200, 200, 429]
    ask = warmed(gateway)
    gateway.engine.weights = "two"
    wait_until(lambda: ask().headers["x-cache"] == "miss", interval=0.1)
    assert [ask().headers["x-cache"] for _ in range(2)] == ["hit", "hit"]
    gateway.reload(models={"chat": {"system_prompt": "Be brief."}})
    wait_until(lambda: ask().headers["x-cache"] == "miss", interval=0.1)


def test_repeat_sees_a_changed_document_cache(gateway):
    made = {"name": "notes", "model": "chat", "documents": [{"text": "One."}]}
    assert gateway.post("/v1/document-caches", made).ok
    ask = warmed(gateway, model="chat@notes")
    assert gateway.post("/v1/document-caches/notes/documents", {"documents": [{"text": "Two."}]}).ok
    assert ask().headers["x-cache"] == "miss"


def test_repeat_sees_an_entry_that_was_written_anew(gateway):
    ask = warmed(gateway)
    gateway.engine.reply = "Second thoughts."
    assert ask(headers={"cache-control": "no-cache"}).headers["x-cache"] == "bypass"
    for reply in (ask(), ask()):
        text = reply.json()["choices"][0]["message"]["content"]
        assert (reply.headers["x-cache"], text) == ("hit", "Second thoughts.")
