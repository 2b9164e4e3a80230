"""Batches: how busy they keep the slots, what they cost an interactive request, and their memory.

The gateway runs as `llm-server serve` on the simulated engine, whose jobs take a fixed time.
"""

import itertools
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openai
import requests

from benchmarks.systems import System, ours, set_engine, simulated_engine

SLOTS, LINES, JOB_SECONDS = 4, 1000, 0.2
PROBES = 20
FILES = ((5_000, 20), (50_000, 200))  # lines, megabytes
RUN_LINES = 500  # of each of those files, before it is cancelled
ENDS = ("completed", "failed", "expired", "cancelled")


def body(text: str) -> dict[str, Any]:
    return {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 10}


def start(client: openai.OpenAI, lines: int, line_bytes: int = 0) -> str:
    with tempfile.TemporaryFile() as file:
        for number in range(lines):
            text = f"Line {number}.".ljust(line_bytes - 170, "x")
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
            file.write(json.dumps(line | {"body": body(text)}).encode() + b"\n")
        file.seek(0)
        id = client.files.create(file=("lines.jsonl", file), purpose="batch").id
    return client.batches.create(
        input_file_id=id, endpoint="/v1/chat/completions", completion_window="24h"
    ).id


def wait(client: openai.OpenAI, id: str, completed: float = float("inf")) -> Any:
    while True:
        batch = client.batches.retrieve(id)
        assert batch.request_counts and batch.status != "failed", batch
        if batch.status in ENDS or batch.request_counts.completed >= completed:
            return batch
        time.sleep(0.1)


def client_of(system: System) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{system.url}/v1", api_key=system.keys(1)[0], max_retries=0)


def busy_slots(system: System) -> None:
    """Idle time is all in which the engine works on no job: hand-overs, the start and the end count."""
    with client_of(system) as client, client_of(system) as person:

        def probe(number: int) -> float:
            time.sleep(JOB_SECONDS * number / PROBES)  # so that they come at every point of a job
            began = time.monotonic()
            person.chat.completions.create(**body("Hello"))
            return time.monotonic() - began

        alone = statistics.median(probe(0) for _ in range(5))
        id = start(client, LINES)
        began = time.monotonic()
        wait(client, id, 2 * SLOTS)
        waits = [(probe(number) - alone) / JOB_SECONDS for number in range(PROBES)]
        batch = wait(client, id)
        seconds = time.monotonic() - began
        assert batch.request_counts.completed == LINES, batch
    busy = (LINES + PROBES) * JOB_SECONDS / (SLOTS * seconds)
    print(f"{LINES} lines of {JOB_SECONDS} s on {SLOTS} slots took {seconds:.1f} s")
    print(f"  slots busy: {busy:.1%} (target: at least 95%)")
    middle, longest = statistics.median(waits), max(waits)
    print(f"  interactive wait, in jobs: median {middle:.2f}, longest {longest:.2f} (target: at most 1)")


@contextmanager
def watched(system: System) -> Iterator[tuple[list[float], list[float]]]:
    """Samples of the gateway's memory, and of how long another client waits for the web process."""
    sizes: list[float] = []
    delays: list[float] = []
    done = threading.Event()

    def watch() -> None:
        with requests.Session() as session:
            for turn in itertools.count():
                delays.append(session.get(f"{system.url}/healthz", timeout=60).elapsed.total_seconds())
                if turn % 5 == 0:
                    sizes.append(system.megabytes())
                if done.wait(0.02):
                    return

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes, delays
    finally:
        done.set()
        thread.join()


def memory(system: System, lines: int, megabytes: int) -> None:
    """Upload, check, run the first lines, cancel (which reads all the others) and download."""
    before = system.megabytes()
    with client_of(system) as client, watched(system) as (sizes, delays):
        id = start(client, lines, megabytes * 10**6 // lines)
        wait(client, id, RUN_LINES)
        client.batches.cancel(id)
        batch = wait(client, id)
        assert batch.request_counts.completed + batch.request_counts.failed == lines, batch
        with client.files.with_streaming_response.content(batch.input_file_id) as reply:
            size = sum(map(len, reply.iter_bytes()))
    print(
        f"{lines} lines, {size / 1e6:.0f} MB: memory {before:.0f} MB before, {max(sizes):.0f} MB at most;"
        f" another client waited {max(delays) * 1000:.0f} ms at most"
    )


def main() -> None:
    with simulated_engine() as engine, ours(engine.url, SLOTS) as system:
        set_engine(engine, slots=SLOTS, pace=JOB_SECONDS / 10)
        busy_slots(system)
        set_engine(engine, slots=SLOTS, pace=0)
        for lines, megabytes in FILES:
            memory(system, lines, megabytes)


if __name__ == "__main__":
    main()
