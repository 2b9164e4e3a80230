"""CPU that the gateway's own HTTP client spends on an engine's streams, beside urllib3's on the same ones.

Both run 64 streams of 50 tokens a second under gevent, and only cut them into documents. The engine is a
scripted one in its own process.
"""

import statistics
import subprocess
import sys
import time
from contextlib import closing

import msgspec
import urllib3
from gevent import monkey
from gevent.pool import Pool

from llm_server.backends.connection import ConnectionPool
from llm_server.backends.endpoint import Endpoint
from llm_server.backends.framing import payloads
from llm_server.config import BackendConfig

STREAMS = 64
TOKENS = 100


def cpu_seconds(read, tokens, requests):
    body = msgspec.json.encode({"model": "scripted", "prompt": "Hi", "max_tokens": tokens})
    started = time.process_time()
    counts = Pool(STREAMS).map(lambda _: sum(1 for _ in payloads(read(body))), range(requests))
    assert set(counts) == {tokens + 2}
    return (time.process_time() - started) / requests


def measure(url):
    streams = ConnectionPool(Endpoint(BackendConfig(url)))
    pool = urllib3.connection_from_url(url, maxsize=STREAMS)

    def ours(body):
        with closing(streams.post("/v1/completions", body, 30)) as response:
            yield from response.pieces()

    def theirs(body):
        options = {"preload_content": False, "retries": False, "timeout": 30}
        return pool.urlopen("POST", "/v1/completions", body, **options).read_chunked()

    runs = {"ours": [], "urllib3": []}
    for _ in range(3):
        for name, read in (("ours", ours), ("urllib3", theirs)):
            one, many = cpu_seconds(read, 1, 8 * STREAMS), cpu_seconds(read, TOKENS + 1, STREAMS)
            runs[name].append((one, (many - one) / TOKENS))
    return {
        name: [statistics.median(part) for part in zip(*each, strict=True)] for name, each in runs.items()
    }


def main():
    monkey.patch_socket()
    monkey.patch_select()
    options = ["--kind", "openai", "--pace", "0.02", "--slots", str(STREAMS), "--reply", " x" * (TOKENS + 1)]
    command = [sys.executable, "-m", "tests.support.scripted", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as engine:
        try:
            medians = measure(engine.stdout.readline().strip())
        finally:
            engine.kill()
    for at, unit in enumerate(("request", "token")):
        ours, theirs = medians["ours"][at] * 1e6, medians["urllib3"][at] * 1e6
        print(f"CPU a {unit}: {ours:.0f} us, urllib3 {theirs:.0f} us, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
