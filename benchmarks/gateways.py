"""This gateway beside the engine alone, the LiteLLM proxy and vllm-router, all on the same cores."""

import argparse
import asyncio
import functools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from benchmarks import chart, crowd, measures, systems, tables
from benchmarks.load import with_spread
from benchmarks.measures import TOKENS, load
from benchmarks.systems import System
from benchmarks.tables import Figures
from tests.support.parts import llama_server

Start = Callable[[str, int, str], AbstractContextManager[System]]  # engine's URL, slots, kind

STARTS: dict[str, Start] = {
    "direct": lambda url, slots, kind: nullcontext(System(url)),
    "llm-server": systems.ours,
    "llm-server x2": functools.partial(systems.ours, server={"web_processes": 2}),
    "LiteLLM x1": lambda url, slots, kind: systems.litellm(url, 1),
    "LiteLLM x2": lambda url, slots, kind: systems.litellm(url, 2),
    "vllm-router": lambda url, slots, kind: systems.vllm_router(url),
}
PARTS = ["simulated", "idle", "real", "crowd"]


def run_simulated(names: list[str], repeats: int, seconds: float, figures: Figures) -> None:
    """A machine's speed drifts, so all the systems stay up and take turns at each load."""
    with systems.simulated_engine() as engine, ExitStack() as stack:
        wide = {name: stack.enter_context(STARTS[name](engine.url, 64, "openai")) for name in names}
        ours = {name: system for name, system in wide.items() if system.store}
        # Only this gateway is told how many slots there are.
        narrow = wide | {name: stack.enter_context(STARTS[name](engine.url, 8, "openai")) for name in ours}
        for system in wide.values():
            load(system, 32, 1, TOKENS, temperature=0)
        for repeat in range(repeats):
            for running, loads in (
                (wide, [measures.misses, measures.hits]),
                (wide, [measures.streams]),
                (narrow, [measures.saturated]),
            ):
                for name, system in running.items():
                    for measure in loads if name in ours else loads[:1]:
                        for what, value in measure(system, engine, seconds).items():
                            figures[what][name].append(value)
            print(f"simulated engine: {repeat + 1} of {repeats}", flush=True)


def run_idle(names: list[str], repeats: int, figures: Figures) -> None:
    """Two seconds after a fresh start's first request."""
    with systems.simulated_engine() as engine:
        for name in names * repeats:
            with STARTS[name](engine.url, 64, "openai") as system:
                load(system, 1, 0.01, TOKENS)
                time.sleep(2)
                figures["memory"][name].append(system.megabytes())
                figures["pss"][name].append(system.proportional_megabytes())


def run_real(names: list[str], pairs: int, figures: Figures) -> None:
    """The engine's own speed drifts, so each run has a direct one next to it, before and after by turns."""
    with tempfile.TemporaryDirectory() as folder, llama_server(folder, slots=2, context=512) as engine:
        direct = System(engine.url, engine.pid)
        for name in names:
            with STARTS[name](engine.url, 2, "llama.cpp") as system:
                measures.real(system, direct)
                sides = [("_direct", direct), ("", system)]
                for _ in range(pairs):
                    for suffix, side in sides:
                        for what, value in measures.real(side, direct).items():
                            figures[what + suffix][name].append(value)
                    sides.reverse()
            figures["real"]["direct"] += figures["real_direct"][name]
            print(f"real engine: {name}", flush=True)


def run_crowd(names: list[str], repeats: int) -> None:
    crowd.raise_file_limit()
    rows = {}
    for name, streams in [(name, 5000) for name in names] + [("llm-server", 10_000)] * (
        "llm-server" in names
    ):
        crowds = []
        for _ in range(repeats):
            with systems.simulated_engine() as engine, STARTS[name](engine.url, 8, "openai") as system:
                crowds.append(asyncio.run(crowd.gather_crowd(system, engine, streams)))
            print(f"{streams:,} waiting on {name}: {crowds[-1]}", flush=True)
        table = [(each.whole, each.failed, each.megabytes, 1000 * each.slowest_probe) for each in crowds]
        rows[f"{streams:,} on {name}"] = [with_spread(values) for values in zip(*table, strict=True)]
    columns = [f"Whole within {crowd.PATIENCE} s", "Failed", "Memory, MB", "Slowest liveness probe, ms"]
    tables.show("Streams waiting", columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--repeats", type=int, default=3, help="the noisier parts run two or three times as many"
    )
    parser.add_argument("--seconds", type=float, default=3, help="of each load on the simulated engine")
    parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
    args = parser.parse_args()
    names, figures = args.systems, defaultdict(lambda: defaultdict(list))
    singles = [name for name in names if name != "direct" and not name.endswith("x2")]
    if any(name.startswith(("LiteLLM", "vllm")) for name in names):
        print(", ".join(f"{peer} {systems.version_of(peer)}" for peer in systems.PEERS))
    if "simulated" in args.parts:
        run_simulated(names, 2 * args.repeats, args.seconds, figures)
    if "idle" in args.parts:
        run_idle(singles, args.repeats, figures)
    if "real" in args.parts:
        run_real(singles, 3 * args.repeats, figures)
    tables.show_ratios(figures, names)
    tables.show_figures(figures, names)
    if args.chart:
        args.chart.write_text(chart.draw(figures), encoding="utf-8")
    if "crowd" in args.parts:
        run_crowd(singles, args.repeats)


if __name__ == "__main__":
    main()
