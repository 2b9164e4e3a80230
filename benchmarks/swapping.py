"""Swapping: how long cold models wait behind busy ones, and how much of a device's time goes to loading.

Simulated runs go side by side, in real time. Those on real engines take turns.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.load import percentile
from benchmarks.swapping_loads import Ask, Served, Swapper, flood, over_http, replay
from benchmarks.systems import System, serving
from benchmarks.tables import show
from llm_server.scheduler.devices import read_residents
from tests.support.parts import Part, answers, free_port, program, starter_gguf
from tests.support.slow_engine import command

LOAD_SECONDS = 3  # of the simulated engine
PACE = 0.02
REAL_SLOTS, REAL_CONTEXT, REAL_TOKENS = 2, 512, 24
REAL_GAP = 8  # seconds between requests for cold models
NO_EARLY_END = {"logit_bias": {"2": -100, "0": -100}}

Load = Callable[[Ask], Awaitable[list[Served]]]


@dataclass
class Run:
    served: list[Served]
    loads: int | None = None  # None where a system does not tell
    loading_seconds: float = 0

    @property
    def seconds(self) -> float:
        return max(each.ended for each in self.served) - min(each.sent for each in self.served)

    @property
    def loading(self) -> list[str]:
        if self.loads is None:
            return ["", ""]
        return [str(self.loads), f"{100 * self.loading_seconds / self.seconds:.1f}%"]

    @property
    def failed(self) -> str:
        return f"{sum(not each.ok for each in self.served)} of {len(self.served)}"


def through_gateway(load: Load, room: int, models: dict[str, dict[str, Any]], **fields: object) -> Run:
    models = {name: model | {"memory_gb": 1} for name, model in models.items()}
    with serving(devices={"gpu0": {"memory_gb": room}}, models=models) as system:

        def totals() -> tuple[int, int]:
            assert system.store
            residents = read_residents(system.store).values()
            return sum(each.load for each in residents), sum(each.loading_ms for each in residents)

        async def run() -> Run:
            ask = over_http(system, **fields)
            await asyncio.gather(*(ask("operator", name, 1) for name in list(models)[:room]))  # as preloaded
            before, served, after = totals(), await load(ask), totals()
            return Run(served, after[0] - before[0], (after[1] - before[1]) / 1000)

        return asyncio.run(run())


def simulated(load: Load, names: str, room: int, slots: int, policy: str) -> Run:
    if policy == "llm-server":
        options = {
            "load_seconds": LOAD_SECONDS,
            "pace": PACE,
            "slots": slots,
            "tokens": 2000,
            "context": 4096,
        }
        return through_gateway(load, room, {name: {"command": command(name, **options)} for name in names})

    async def run() -> Run:
        swapper = Swapper(policy == "In order of arrival", room, slots, LOAD_SECONDS, PACE)
        await asyncio.gather(*(swapper.ask("operator", name, 1) for name in names[:room]))
        served = await load(swapper.ask)
        return Run(served, swapper.loads - room, (swapper.loads - room) * LOAD_SECONDS)

    return asyncio.run(run())


def show_flood(title: str, runs: dict[str, Run], alone: Run | None, load_seconds: float | None) -> None:
    """With no `load_seconds`, each run's own mean counts."""

    def rate(run: Run) -> float:
        own = [each for each in run.served if each.account == "flooder" and each.ok]
        return len(own) / Run(own).seconds

    rows = {}
    for name, run in runs.items():
        waits = [each.wait for each in run.served if each.account != "flooder"]
        unit = load_seconds or (run.loads and run.loading_seconds / run.loads)
        rows[name] = [
            f"{statistics.median(waits):.1f} s",
            f"{max(waits):.1f} s",
            f"{max(waits) / unit:.1f} × {unit:.2f} s" if unit else "",
            *run.loading,
            f"{rate(run):.2f}/s" + (f", {100 * rate(run) / rate(alone):.0f}% of alone" if alone else ""),
            run.failed,
        ]
    columns = ["Cold: median wait", "Longest", "In load times (12)", "Loads", "Loading (20%)", "Flood (50%)"]
    show(title, [*columns, "Failed"], rows)


def show_trace(runs: dict[str, Run]) -> None:
    rows = {}
    for name, run in runs.items():
        waits = [each.wait for each in run.served]
        figures = [percentile(waits, share) for share in (0.5, 0.95, 1)]
        whole = [each.ended - each.sent for each in run.served]
        figures += [percentile(whole, 0.5), max(whole)]
        rows[name] = [*(f"{seconds:.1f} s" for seconds in figures), *run.loading, run.failed]
    columns = ["Median wait", "p95", "Longest", "Median reply", "Longest reply", "Loads", "Loading", "Failed"]
    show("Arena trace, six models, room for two", columns, rows)


def on_simulated_engines(seconds: float, trace: Path | None) -> None:
    policies = ("llm-server", "In order of arrival", "Until its queue is empty")

    def flood_of(gap: float | None) -> Load:
        return partial(flood, seconds=seconds, at_once=200, tokens=50, gap=gap)

    with ThreadPoolExecutor(8) as pool:
        alone = pool.submit(simulated, flood_of(None), "abc", 1, 4, policies[0])
        floods = {each: pool.submit(simulated, flood_of(30), "abc", 1, 4, each) for each in policies}
        floods["llm-server, asked five times as often"] = pool.submit(
            simulated, flood_of(6), "abc", 1, 4, policies[0]
        )
        replays = {}
        if trace:
            load = partial(replay, trace=trace, models="abcdef", seconds=seconds)
            replays = {each: pool.submit(simulated, load, "abcdef", 2, 32, each) for each in policies}
        results = {name: run.result() for name, run in floods.items()}
        show_flood("Flood, simulated engine", results, alone.result(), LOAD_SECONDS)
        show_trace({name: run.result() for name, run in replays.items()})


def distinct_copies(folder: Path) -> dict[str, Path]:
    """Three starter models that differ in one weight, since Ollama loads equal files only once."""
    files = {name: folder / f"{name}.gguf" for name in "abc"}
    for name, path in files.items():
        shutil.copyfile(starter_gguf(), path)
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(name.encode())
    return files


@contextmanager
def ollama(folder: Path, files: dict[str, Path]) -> Iterator[System]:
    url = f"http://127.0.0.1:{free_port()}"
    env = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "ollama"), "OLLAMA_HOST": url}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(REAL_CONTEXT)}
    env |= {"OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_NUM_PARALLEL": str(REAL_SLOTS)}
    with Part([program("ollama"), "serve"], folder / "ollama.log", url, partial(answers, url), env):
        for name, path in files.items():
            (folder / "Modelfile").write_text(f"FROM {path}\nPARAMETER num_thread 1\n")
            create = [program("ollama"), "create", name]
            subprocess.run(create, cwd=folder, env=os.environ | env, check=True, capture_output=True)
        yield System(url)


def on_real_engines(engine: str, seconds: float) -> None:
    def flood_of(gap: float | None, seconds: float = seconds) -> Load:
        return partial(flood, seconds=seconds, at_once=2 * REAL_SLOTS, tokens=REAL_TOKENS, gap=gap)

    with tempfile.TemporaryDirectory() as folder:
        files = distinct_copies(Path(folder))
        if engine == "llama-server":
            sizes = {"slots": REAL_SLOTS, "context": REAL_CONTEXT, "threads": 1}
            models = {name: {"source": str(path), **sizes} for name, path in files.items()}
            alone = through_gateway(flood_of(None, seconds / 4), 1, models, **NO_EARLY_END)
            run = through_gateway(flood_of(REAL_GAP), 1, models, **NO_EARLY_END)
            return show_flood("Flood, llama-server", {"llm-server": run}, alone, None)
        with ollama(Path(folder), files) as system:

            async def directly() -> Run:
                return Run(await flood_of(REAL_GAP)(over_http(system)))

            backend = {"url": system.url, "slots": REAL_SLOTS}
            behind = {name: {"backends": [backend | {"model": name}], "devices": ["gpu0"]} for name in files}
            runs = {"Ollama alone": asyncio.run(directly())}
            runs["llm-server in front of it"] = through_gateway(flood_of(REAL_GAP), 1, behind)
        return show_flood("Flood, Ollama with one model at a time", runs, None, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["simulated", "llama-server", "ollama"], default="simulated")
    parser.add_argument("--trace", type=Path, help="arena.csv, for the simulated engine")
    parser.add_argument("--seconds", type=float, help="of each run: 600, or 60 on a real engine")
    options = parser.parse_args()
    if options.engine == "simulated":
        on_simulated_engines(options.seconds or 600, options.trace)
    else:
        on_real_engines(options.engine, options.seconds or 60)


if __name__ == "__main__":
    main()
