from concurrent.futures import ThreadPoolExecutor

from llm_server.config import ANONYMOUS
from tests.support.parts import redis_server, wait_until


def test_stats_gives_the_queue_and_names_nobody(gateway):
    name = gateway.accounts.find(gateway.key)[0].account
    gateway.engine.hold()
    with ThreadPoolExecutor(3) as pool:
        try:
            pool.map(gateway.chat, "abc")
            wait_until(lambda: gateway.waiting() == 1)
            stats, page = gateway.get("/stats", key=""), gateway.get("/", key="")
        finally:
            gateway.engine.release()
    queue = stats.json()["queue"]
    assert (stats.json()["running_model"], queue["waiting"], queue["running"]) == ("chat", 1, 2)
    assert queue["estimated_wait_sec"] >= 0
    assert "context 2048" in page.text
    for private in (name, "127.0.0.1", *gateway.config.backends):
        assert private not in stats.text + page.text


def test_own_limits_and_usage_hidden_names_and_the_switch(start_gateway, operator_of):
    gateway = start_gateway(
        tiers={"default": {"tokens_per_day": 9000}, "guest": {"requests_per_minute": 5}},
        auth={"anonymous_tier": "guest"},
        models={"chat": {"expose_name": False, "aliases": ["helper"]}},
    )
    used = gateway.chat(model="helper").json()["usage"]
    gateway.chat(model="helper", key=gateway.new_key())
    gateway.chat(model="helper", key="")
    mine = gateway.get("/stats/me").json()
    assert (mine["account"], mine["models"], mine["limits"]["tokens_per_day"]) == ("tester", ["helper"], 9000)
    assert mine["in_use"]["tokens_per_day"] == used["total_tokens"]
    assert [(day["requests"], day["prompt_tokens"]) for day in mine["days"]] == [(1, used["prompt_tokens"])]
    assert gateway.get("/stats/me", key="sk-wrong").status_code == 401

    guest = gateway.get("/stats/me", key="")
    assert (guest.json()["tier"], guest.json()["days"]) == ("guest", [])
    assert "127.0.0.1" not in guest.text
    stats = gateway.get("/stats").text.replace('"task":"chat"', "")  # the same word, but not as a name
    assert '"chat"' not in stats + gateway.get("/").text

    gateway.engine.hold()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(gateway.chat, model="helper", key="")
            wait_until(lambda: gateway.engine.running)
            seen = [operator_of(gateway, role).get("queue")["running"][0] for role in ("admin", "read-only")]
        finally:
            gateway.engine.release()
    assert [job["account"] for job in seen] == [f"{ANONYMOUS} 127.0.0.1", ANONYMOUS]

    gateway.reload(server={"public_status": False})
    wait_until(lambda: gateway.get("/stats").status_code == 404)
    assert [gateway.get(path).status_code for path in ("/", "/stats/me", "/admin")] == [404, 404, 200]


def test_page_tells_of_an_outage_and_folding_goes_on_by_itself_after_it(start_gateway, tmp_path):
    with redis_server(tmp_path, append_only=True) as server:
        gateway = start_gateway(redis=server.url)
        server.stop()
        assert "Not taking requests" in gateway.get("/", key="").text
        assert gateway.get("/stats", key="").status_code == 503
        server.start()
        wait_until(lambda: gateway.chat().ok)
        wait_until(lambda: gateway.store.redis.hget(gateway.store.names.totals, "chat|status:200") == b"1")
