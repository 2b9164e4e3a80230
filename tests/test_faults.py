"""Real processes are killed, frozen and starved under load."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest
import requests

from tests.support.gateway import Gateway, sse_data, streamed_text
from tests.support.parts import Part, answers, free_port, redis_server, wait_until

WHOLE = "Hello from the scripted engine."
RECOVERY_SECONDS = 15
TIERS = {"default": {"tokens_per_day": 10**9, "tokens_per_minute": 10**8, "max_running": 3}}


class Load:
    """Clients that keep asking, streamed and not, cacheable and not, and count how each request ends."""

    def __init__(self, gateway):
        self.gateway, self.ends, self.wrong = gateway, Counter(), []
        self._stop = threading.Event()
        keys = [gateway.new_key(f"load{n}") for n in range(2)]
        self._threads = [threading.Thread(target=self._run, args=(n, keys[n % 2])) for n in range(8)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.wait_for_service()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join(30)
        assert not any(thread.is_alive() for thread in self._threads), "a request hangs"
        assert not self.wrong

    def wait_for_service(self):
        """Until every client has had one more whole reply."""
        before = self.ends.copy()
        wait_until(lambda: all(self.ends[n] > before[n] for n in range(8)), RECOVERY_SECONDS)

    def _run(self, number, key):
        while not self._stop.is_set():
            try:
                end = self._ask(number, key)
            except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                end = "disconnected"
            except Exception as error:
                self.wrong.append(error)
                return
            self.ends[number if end == "whole" else end] += 1
            if end != "whole":
                self._stop.wait(0.1)

    def _ask(self, number, key):
        stream, text = number < 4, f"Question {self.ends[number]} {time.time():.1f}"
        web = number // 2 % len(self.gateway.webs)
        reply = self.gateway.chat(text, key=key, stream=stream, temperature=number % 3, web=web)
        events = list(sse_data(reply)) if stream and reply.ok else [reply.json()]
        if "error" in events[-1]:
            assert events[-1]["error"]["type"] == "server_error" and (stream or not reply.ok), events[-1]
            assert events[-1]["error"]["code"] != "internal_error"
            return events[-1]["error"]["code"]
        if stream:
            assert (streamed_text(events), events[-1]) == (WHOLE, "[DONE]")
        else:
            assert events[0]["choices"][0]["message"]["content"] == WHOLE
        return "whole"


@pytest.fixture
def cluster(tmp_path):
    """Two web processes, two workers, two engines of two slots, and a Redis that persists."""
    with ExitStack() as stack:
        redis = stack.enter_context(redis_server(tmp_path / "redis", append_only=True))
        engines = []
        for number in range(2):
            url = f"http://127.0.0.1:{(port := free_port())}"
            command = [
                sys.executable,
                "-m",
                "tests.support.scripted",
                "--port",
                port,
                "--slots",
                2,
                "--pace",
                0.03,
            ]
            engine = Part(
                command, tmp_path / f"engine{number}.log", url, lambda url=url: answers(f"{url}/health")
            )
            engines.append(stack.enter_context(engine))
        gateway = stack.enter_context(Gateway(tmp_path, redis.url, engines, webs=2, workers=2, tiers=TIERS))
        gateway.redis = redis
        yield gateway

        gateway.wait_idle()
        assert "Traceback" not in gateway.logs()
        assert "unexpected" not in gateway.logs()
        # What the daily limit still holds is real usage, at most 30 tokens a request, and no reservation.
        for account in ("load0", "load1"):
            used = int(gateway.store.redis.hget(gateway.store.names.limits + account, "used"))
            assert used <= 30 * gateway.logs().count(f'account="{account}"') + 200


def assert_slots_respected(gateway):
    assert [requests.get(f"{engine.url}/scripted").json()["peak"] for engine in gateway.engines] == [2, 2]


def test_worker_killed(cluster):
    def running_on_first():
        records = cluster.store.redis.mget(cluster.store.redis.keys(cluster.store.names.worker + "*"))
        return any(
            b'"pid":%d,' % cluster.workers[0].pid in each and b'"running":0' not in each for each in records
        )

    with Load(cluster) as load:
        wait_until(running_on_first)
        cluster.workers[0].kill()
        load.wait_for_service()
        load.wait_for_service()
    assert {end for end in load.ends if isinstance(end, str)} <= {"worker_lost"}
    assert_slots_respected(cluster)


def test_web_process_killed(cluster):
    with Load(cluster) as load:
        cluster.webs[0].kill()
        cluster.webs[0].start()
        load.wait_for_service()
    assert {end for end in load.ends if isinstance(end, str)} == {"disconnected"}
    assert_slots_respected(cluster)


def test_engine_killed(cluster):
    with Load(cluster) as load:
        cluster.engines[0].kill()
        load.wait_for_service()
        cluster.engines[0].start()
        wait_until(
            lambda: requests.get(f"{cluster.engines[0].url}/scripted").json()["completed"], RECOVERY_SECONDS
        )
    assert sum(count for end, count in load.ends.items() if isinstance(end, str)) <= 4  # the streams on it


def test_redis_frozen(cluster):
    with Load(cluster) as load:
        os.kill(cluster.redis.pid, signal.SIGSTOP)
        try:
            wait_until(lambda: all(cluster.get("/readyz", web=web).status_code == 503 for web in (0, 1)))
            # Refused without a wait for Redis, which could never answer in time.
            wait_until(lambda: cluster.chat().elapsed.total_seconds() < 1)
            assert cluster.chat().json()["error"]["code"] == "store_unavailable"
            assert cluster.get("/healthz").ok
            before = load.ends["store_unavailable"]
            wait_until(lambda: cluster.logs().count("lost the subscription") == 2)
            wait_until(lambda: load.ends["store_unavailable"] > before + 16)
        finally:
            os.kill(cluster.redis.pid, signal.SIGCONT)
        load.wait_for_service()
        assert cluster.get("/readyz").ok
    assert not load.ends["disconnected"]
    assert_slots_respected(cluster)


def test_redis_killed_and_restarted(cluster):
    with Load(cluster) as load:
        cluster.redis.kill()
        wait_until(lambda: load.ends["store_unavailable"] >= 8)
        cluster.redis.start()
        load.wait_for_service()
    assert not load.ends["disconnected"]
    assert_slots_respected(cluster)


def test_redis_full(cluster):
    with Load(cluster) as load:
        cluster.store.redis.config_set("maxmemory", 1)
        wait_until(lambda: load.ends["store_full"] >= 8)
        cluster.wait_idle()  # what was admitted still ends
        assert cluster.get("/readyz").json()["error"]["code"] == "store_full"
        cluster.store.redis.config_set("maxmemory", 0)
        load.wait_for_service()
    assert {end for end in load.ends if isinstance(end, str)} == {"store_full"}
