import asyncio

from benchmarks.load import Client
from benchmarks.systems import TIER, simulated_engine
from llm_server.cache.replies import cache_size
from llm_server.usage.aggregation import aggregate
from tests.support.parts import wait_until

REQUESTS, CLIENTS = 10_000, 20
# What is there whatever the number of requests: accounts, backends, processes and totals.
LASTING = ("key", "account", "backend", "free", "holds", "vouched", "route", "pool", "webs", "workers")
LASTING += ("usage", "totals", "speeds")


def test_ten_thousand_requests_leave_only_totals_and_what_expires(start_gateway):
    async def ask(key):
        client = await Client.open(gateway.url, key)
        for number in range(REQUESTS // CLIENTS):
            text = "Again" if number % 5 == 0 else ""
            await client.chat(4, text, stream=number % 2 == 0, temperature=number % 3)
        client.close()

    async def load():
        await asyncio.gather(*map(ask, [gateway.new_key() for _ in range(5)] * (CLIENTS // 5)))

    with simulated_engine() as engine:
        models = {"chat": {"backends": [{"url": engine.url, "kind": "openai", "slots": 8}]}}
        gateway = start_gateway(engine, models=models, tiers={"default": TIER}, cache={"ttl_seconds": 1})
        asyncio.run(load())
    gateway.wait_idle()
    wait_until(lambda: cache_size(gateway.store) == (0, 0))
    aggregate(gateway.store)

    redis, prefix = gateway.store.redis, gateway.config.server.redis_prefix
    keys = redis.keys(prefix + "*")
    lasting = [key.decode() for key in keys if redis.ttl(key) == -1]
    assert [key for key in lasting if not key.removeprefix(prefix).startswith(LASTING)] == []
    assert sum(redis.memory_usage(key) or 0 for key in lasting) < 20_000
    assert len(keys) < 200
    stats = gateway.get("/admin/api/stats", key=gateway.new_key(role="admin")).json()
    assert stats["totals"]["requests"] == REQUESTS
