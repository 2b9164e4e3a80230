"""Pausing: a light user's wait behind long work, what it costs, and streams whose engine is killed.

Each run has a gateway and engines of its own. On the simulated engine all runs go side by side, and on
llama-server those of one row.
"""

import argparse
import asyncio
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import requests

from benchmarks.load import Answer, gaps, percentile
from benchmarks.pausing_loads import Clients, Crowded, Load, crowd, over_a_kill, replay
from benchmarks.systems import System, ours, simulated_vllm
from benchmarks.tables import show
from llm_server.usage.aggregation import aggregate
from llm_server.usage.stats import Stats, added, stats_of, totals_by_model
from tests.support.parts import llama_server, wait_until

TWO_MINUTES = 4800  # tokens, on the simulated engine
STARTS_AT_ONCE = 4
CORE_TURN_SECONDS = 0.25
NO_CACHE = {"cache_tokens": 0}


@dataclass(frozen=True)
class Size:
    real: bool
    context: int
    loads: dict[str, Load]
    seconds: float  # of each load, and of the trace
    kill_streams: int
    kill_tokens: int
    trace_slots: int
    trace_every: int


SIMULATED = Size(
    real=False,
    context=16_384,
    loads={
        "long": Load("2 accounts, each with 4 two-minute replies", 4, 2, 4, TWO_MINUTES),
        "one-slot": Load("A two-minute reply on a model with one slot", 1, 1, 1, TWO_MINUTES),
        "prompts": Load("4 requests of 500 prompts", 4, 1, 4, 40, prompts=500),
        "batch": Load("A batch of two-minute replies", 4, 1, 16, TWO_MINUTES, batch=True),
        "accounts": Load("16 accounts, each with a two-minute reply", 4, 16, 1, TWO_MINUTES),
        "cached": Load("4 such accounts with 4,000-token prompts", 4, 4, 1, TWO_MINUTES, 4000),
        "dear": Load(
            "8 such accounts, 4,000-token prompts, no cache", 4, 8, 1, TWO_MINUTES, 4000, engine=NO_CACHE
        ),
    },
    seconds=150,
    kill_streams=32,
    kill_tokens=400,
    trace_slots=12,
    trace_every=1,
)
REAL = Size(
    real=True,
    context=2048,
    loads={
        "long": Load("An account with 2 replies of 1,000 tokens", 2, 1, 2, 1000),
        "prompts": Load("2 requests of 100 prompts", 2, 1, 2, 16, 20, prompts=100),
        "batch": Load("A batch of 1,000-token replies", 2, 1, 16, 1000, batch=True),
        "accounts": Load("4 accounts, each with a reply of 300 tokens", 2, 4, 1, 300),
    },
    seconds=35,
    kill_streams=8,
    kill_tokens=60,
    trace_slots=2,
    trace_every=8,
)


@contextmanager
def engine_for(size: Size, slots: int, **settings: int) -> Iterator[System]:
    if size.real:
        with (
            tempfile.TemporaryDirectory() as folder,
            llama_server(folder, slots=slots, context=size.context) as part,
        ):
            yield System(part.url, part.pid)
        return
    with simulated_vllm(slots=slots, **settings) as engine:
        yield engine


@contextmanager
def rotating_cores(pid: int, offset: int) -> Iterator[None]:
    """Moves a process from core to core. A virtual machine's cores differ in speed, for a minute at a time.

    Processes with different offsets are on different cores at any moment, and get the same cores in all.
    """
    cores, done = sorted(os.sched_getaffinity(0)), threading.Event()

    def rotate() -> None:
        while not done.wait(CORE_TURN_SECONDS - time.monotonic() % CORE_TURN_SECONDS):
            core = cores[(offset + round(time.monotonic() / CORE_TURN_SECONDS)) % len(cores)]
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), {core})

    with ThreadPoolExecutor(1) as pool:
        rotation = pool.submit(rotate)
        try:
            yield
        finally:
            done.set()
        rotation.result()


@contextmanager
def clients_of(size: Size, engines: list[System], slots: int, pausing: bool | None) -> Iterator[Clients]:
    """Through a gateway, or straight to the engine if `pausing` is None."""
    fields = {}
    if size.real:  # The model is made to write " word" for ever, so that clients can count its tokens.
        (token,) = requests.post(f"{engines[0].url}/tokenize", json={"content": " word"}, timeout=30).json()[
            "tokens"
        ]
        fields = {"logit_bias": {str(token): 100}}
    if pausing is None:
        yield Clients(engines[0], fields)
        return
    kind = "llama.cpp" if size.real else "vllm"
    backends = [{"url": each.url, "kind": kind, "slots": slots, "context": size.context} for each in engines]
    settings: dict[str, Any] = {"models": {"chat": {"backends": backends}}, "limits": {"pausing": pausing}}
    with ours("", slots, tiers={"default": {"max_output_tokens": size.context}}, **settings) as gateway:
        wait_until(lambda: public_stats(gateway)["models"][0]["slots"] == slots * len(engines), interval=0.2)
        yield Clients(gateway, fields)


def public_stats(gateway: System) -> Any:
    return requests.get(f"{gateway.url}/stats", timeout=30).json()


def totals_of(gateway: System) -> Stats:
    """A request counts when it has ended, so this waits until all have."""
    assert gateway.store
    wait_until(lambda: not public_stats(gateway)["queue"]["running"], interval=0.2)
    aggregate(gateway.store)
    return stats_of(added(totals_by_model(gateway.store).values()))


def run_load(size: Size, load: Load, pausing: bool, all_ready: Callable[[], object]) -> tuple[Crowded, Stats]:
    with (
        engine_for(size, load.slots, **load.engine) as engine,
        clients_of(size, [engine], load.slots, pausing) as clients,
        rotating_cores(engine.pid, offset=pausing) if size.real else nullcontext(),
    ):
        all_ready()
        return asyncio.run(crowd(clients, load, size.seconds)), totals_of(clients.system)


def run_kill(size: Size, all_ready: Callable[[], object]) -> tuple[list[Answer], Stats]:
    slots = size.kill_streams // 2
    with ExitStack() as stack:
        engines = [stack.enter_context(engine_for(size, slots)) for _ in range(2)]
        clients = stack.enter_context(clients_of(size, engines, slots, True))
        all_ready()
        kill = partial(os.kill, engines[0].pid, signal.SIGKILL)
        return asyncio.run(over_a_kill(clients, size.kill_streams, size.kill_tokens, kill)), totals_of(
            clients.system
        )


def run_trace(size: Size, trace: Path, pausing: bool | None, all_ready: Callable[[], object]) -> list[float]:
    slots = size.trace_slots
    with engine_for(size, slots) as engine, clients_of(size, [engine], slots, pausing) as clients:
        all_ready()
        return asyncio.run(replay(clients, trace, size.seconds, size.trace_every))


def side_by_side(runs: dict[Any, Callable[..., Any]]) -> dict[Any, Any]:
    """No run begins until every one has started its processes. One that fails is reported and left out."""
    barrier, starting, results = threading.Barrier(len(runs)), threading.Semaphore(STARTS_AT_ONCE), {}

    def in_step(run: Callable[..., Any]) -> Any:
        with ExitStack() as start:  # closed when its processes are up, or have failed to start
            start.callback(barrier.wait)
            start.enter_context(starting)
            return run(start.close)

    with ThreadPoolExecutor(len(runs)) as pool:
        futures = {name: pool.submit(in_step, run) for name, run in runs.items()}
    for name, future in futures.items():
        if error := future.exception():
            print(f"{name} failed:")
            traceback.print_exception(error)
        else:
            results[name] = future.result()
    return results


def is_whole(answer: Answer, size: Size) -> bool:
    numbers = [b"" if size.real else b"%d" % number for number in range(size.kill_tokens)]
    ended_well = b'"finish_reason":"length"' in answer.body and b"data: [DONE]" in answer.body
    return ended_well and re.findall(rb" word(\d*)", answer.body) == numbers


def load_row(load: Load, with_it: tuple[Crowded, Stats], without: Crowded) -> list[str]:
    seen, totals = with_it
    streamed = [
        f"{1 - seen.tokens / without.tokens:.1%}" if without.tokens else "",
        f"{seen.least_share:.0%} ({without.least_share:.0%})",
        f"{seen.longest_silence:.1f} ({without.longest_silence:.1f})",
    ]
    return [
        f"{seen.delay_p95:.2f} ({without.delay_p95:.1f})",
        f"{seen.longest_delay:.1f}",
        str(seen.light_requests),
        str(totals.pausing.pauses),
        f"{totals.pausing.resume_seconds / totals.engine_seconds:.1%}",
        *([""] * len(streamed) if load.batch else streamed),
    ]


def report(size: Size, results: dict[Any, Any]) -> None:
    columns = ["Light user's delay at p95, s", "Longest, s", "Light requests", "Pauses"]
    columns += ["Slot time spent resuming", "Tokens a second lost", "Least share", "Longest silence, s"]
    rows = {
        load.title: load_row(load, results[name, True], results[name, False][0])
        for name, load in size.loads.items()
        if (name, True) in results and (name, False) in results
    }
    show("With pausing (without)", columns, rows)
    if "kill" in results:
        answers, totals = results["kill"]
        whole = sum(is_whole(each, size) for each in answers)
        print(
            f"\nOne of two engines killed: {whole} of {len(answers)} streams whole,"
            f" {totals.pausing.requests} carried over, longest gap {max(gaps(answers)):.1f} s"
        )
    rows = {
        title: [f"{percentile(times, 0.5):.2f}", f"{percentile(times, 0.99):.2f}", str(len(times))]
        for title, pausing in (("Direct", None), ("Without pausing", False), ("With pausing", True))
        if (times := results.get(("trace", pausing)))
    }
    show("The trace's light clients", ["First token at p50, s", "At p99, s", "Requests"], rows)


def main() -> None:
    parts = [*SIMULATED.loads, "kill", "trace"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="on llama-server, at a smaller size")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--trace", type=Path, help="a CSV of seconds, client, prompt_tokens, output_tokens")
    parser.add_argument("--seconds", type=float, help="of each load, and of the trace")
    options = parser.parse_args()
    size = REAL if options.real else SIMULATED
    size = replace(size, seconds=options.seconds or size.seconds)

    rows: list[dict[Any, Callable[..., Any]]] = [
        {(name, pausing): partial(run_load, size, load, pausing) for pausing in (True, False)}
        for name, load in size.loads.items()
        if name in options.parts
    ]
    if "kill" in options.parts:
        rows.append({"kill": partial(run_kill, size)})
    if "trace" in options.parts and options.trace:
        rows.append(
            {("trace", each): partial(run_trace, size, options.trace, each) for each in (None, False, True)}
        )
    if not size.real and rows:
        rows = [{name: run for row in rows for name, run in row.items()}]
    results = {name: result for row in rows for name, result in side_by_side(row).items()}
    report(size, results)
    sys.exit(len(results) < sum(map(len, rows)))


if __name__ == "__main__":
    main()
