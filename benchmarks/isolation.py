"""What one account's heavy or wrong requests cost, in memory and in pauses of another account's stream.

    python -m benchmarks.isolation [TEXT ...]    # only the loads whose names hold one of these texts

It needs Linux, for the cap on memory and for each process's peak.
"""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests

from benchmarks.isolation_loads import CHAT, CLIENT_TIMEOUT, MB, Load, Sender, loads
from benchmarks.load import chat_body
from benchmarks.systems import System, ours, set_engine, simulated_engine, started
from benchmarks.tables import show
from tests.support.parts import free_port

PACE = 0.02  # seconds between the stream's tokens
CAP = 1500 * MB  # of address space, for each process, above what it has when idle
SETTLE_SECONDS = 3  # after a load, before memory is read again
COLUMNS = [
    "Size, MB",
    "Longest gap, ms",
    "CPU in a gap, ms",
    "Peak, MB",
    "Peak over size",
    "Kept, MB",
    "In Redis, MB",
]


class Bystander(threading.Thread):
    """Streams until it is stopped, and notes the longest wait for a token.

    It also notes the most CPU time that one process spent between two tokens, which other programs on the
    machine disturb far less.
    """

    def __init__(self, system: System) -> None:
        super().__init__(daemon=True)
        self.gap = self.cpu_gap = 0.0
        self.streaming, self.stopping = threading.Event(), threading.Event()
        self.unbroken = False
        self._system, self._processes = system, system.processes()

    def run(self) -> None:
        last, last_cpu = 0.0, []
        for _ in self._tokens():
            now, cpu = time.perf_counter(), [sum(each.cpu_times()[:2]) for each in self._processes]
            if last:
                self.gap = max(self.gap, now - last)
                self.cpu_gap = max(self.cpu_gap, *[b - a for a, b in zip(last_cpu, cpu, strict=True)])
            last, last_cpu = now, cpu
            self.streaming.set()
            if self.stopping.is_set():
                self.unbroken = True
                return

    def _tokens(self) -> Iterator[bytes]:
        url, headers = self._system.url + CHAT, {"x-api-key": self._system.keys(1)[0]}
        while True:
            with requests.post(
                url, chat_body(4096, stream=True), headers=headers, stream=True, timeout=60
            ) as reply:
                reply.raise_for_status()
                for data in reply.iter_content(None):
                    if b'"error"' in data:
                        raise RuntimeError(f"the stream failed: {data!r}")
                    if b" word" in data:
                        yield data


def memory(processes: list[psutil.Process], field: str = "VmRSS") -> int:
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return sum(1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0]) for status in statuses)


def measure(load: Load, system: System, engine: System) -> list[str]:
    processes = system.processes()
    redis = [each for each in processes if each.name().endswith(("valkey-server", "redis-server"))]
    python = [each for each in processes if each not in redis]
    bystander = Bystander(system)
    bystander.start()
    bystander.streaming.wait(60)
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # start its peak again
    before, redis_before = memory(python), memory(redis)
    try:
        size = load(Sender(system, engine, system.keys(1)[0]))
        time.sleep(SETTLE_SECONDS)
    finally:
        bystander.stopping.set()
        bystander.join()
    if not bystander.unbroken:
        raise RuntimeError("the other account's stream broke")
    peak, kept = memory(python, "VmHWM") - before, memory(python) - before
    redis_peak = memory(redis, "VmHWM") - redis_before
    whole = [f"{round(value):,}" for value in (1000 * bystander.gap, 1000 * bystander.cpu_gap, peak / MB)]
    return [
        f"{size / MB:.3g}",
        *whole,
        f"{peak / size:.1f}",
        *[f"{round(each / MB):,}" for each in (kept, redis_peak)],
    ]


@contextmanager
def scripted_llama() -> Iterator[System]:
    port = free_port()
    command = [sys.executable, "-m", "tests.support.scripted", "--port", port]
    with started(command, port, "/health", {"PYTHONPATH": str(Path(__file__).parent.parent)}) as engine:
        yield engine


@contextmanager
def capped_gateway(streamer: System, large: System, small: System) -> Iterator[System]:
    models = {
        "large": {"backends": [{"url": large.url, "kind": "openai", "slots": 4, "context": 10**8}]},
        "small": {"backends": [{"url": small.url}]},
    }
    with ours(streamer.url, 4, models=models, limits={"client_timeout_seconds": CLIENT_TIMEOUT}) as system:
        for process in system.processes():
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + CAP,) * 2)
        yield system


def main(wanted: list[str]) -> None:
    rows, failed = {}, False
    with simulated_engine() as streamer, simulated_engine() as large, scripted_llama() as small:
        set_engine(streamer, pace=PACE)
        for name, load in loads():
            if wanted and not any(text in name for text in wanted):
                continue
            # A new gateway for each load, so that none runs in memory that an earlier one has left.
            with capped_gateway(streamer, large, small) as system:
                try:
                    rows[name] = measure(load, system, large)
                except (RuntimeError, OSError) as error:
                    rows[name], failed = [f"failed: {error}"], True
            print(name, *rows[name], sep=" | ", file=sys.stderr, flush=True)
    show("Load", COLUMNS, rows)
    sys.exit(failed)


if __name__ == "__main__":
    main(sys.argv[1:])
