"""Where the gateway's CPU goes: by process, and by py-spy within the web process and the worker.

py-spy counts only while Python holds its lock, since on few cores a system call looks as long as the other
process that it wakes. The system calls' share is the kernel's own figure.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.measures import PACE, TOKENS, load
from benchmarks.systems import System, ours, set_engine, simulated_engine

# clients, the engine's pace, and the request's fields
LOADS = {
    "miss, one client": (1, 0, {"temperature": 0}),
    "miss": (32, 0, {"temperature": 0}),
    "hit": (32, 0, {"temperature": 0, "text": "The same question"}),
    "streamed token": (64, PACE, {"stream": True}),
}


def parts_of(system: System) -> dict[str, psutil.Process]:
    """gunicorn's worker comes after its master, and so replaces it."""
    words = {"web": " web ", "worker": " worker ", "Redis": "valkey-server"}
    commands = {process: " ".join(process.cmdline()) for process in system.processes()}
    return {
        part: each for each, command in commands.items() for part, word in words.items() if word in command
    }


def run(system: System, engine: System, name: str, seconds: int) -> int:
    """Returns how many requests or tokens that was."""
    clients, pace, fields = LOADS[name]
    set_engine(engine, pace=pace)
    if not pace:
        return len(load(system, clients, seconds, TOKENS, **fields))
    tokens = round(seconds / pace)
    return tokens * len(load(system, clients, 1, tokens, 0.5, **fields))


def largest(samples: Path) -> str:
    packages, functions = Counter[str](), Counter[str]()
    for line in samples.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if frame := re.search(r"([^;]+) \(([^;]+?)(?::\d+)?\)$", stack):
            functions[frame[1]] += int(count)
            packages[re.sub(r"^(llm_server/\w+|\w+).*", r"\1", frame[2])] += int(count)
    return "; ".join(
        ", ".join(f"{name} {count / counts.total():.0%}" for name, count in counts.most_common(most))
        for counts, most in ((packages, 8), (functions, 3))
    )


def profile(system: System, engine: System, name: str, seconds: int, folder: Path) -> None:
    parts = parts_of(system)
    before = {part: process.cpu_times() for part, process in parts.items()}
    count = run(system, engine, name, seconds)
    print(f"\n{name}")
    for part, process in parts.items():
        user, kernel = (now - then for now, then in zip(process.cpu_times()[:2], before[part], strict=False))
        print(f"  {part}: {1e6 * (user + kernel) / count:.0f} us, {1e6 * kernel / count:.0f} in the kernel")
    record = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--rate=300"]
    spies = {
        part: subprocess.Popen(
            [
                *record,
                "--format=raw",
                f"--duration={seconds}",
                f"--pid={parts[part].pid}",
                "-o",
                folder / part,
            ],
            stdout=subprocess.DEVNULL,
        )
        for part in (("web",) if name == "hit" else ("web", "worker"))
    }
    run(system, engine, name, seconds)
    for part, spy in spies.items():
        if spy.wait():
            raise SystemExit("py-spy failed. It needs root, or leave to trace other processes.")
        print(f"  in the {part}: {largest(folder / part)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=15, help="of each load, with py-spy and without")
    seconds = parser.parse_args().seconds
    with (
        simulated_engine() as engine,
        ours(engine.url, 64) as system,
        tempfile.TemporaryDirectory() as folder,
    ):
        run(system, engine, "miss", 1)
        for name in LOADS:
            profile(system, engine, name, seconds, Path(folder))


if __name__ == "__main__":
    main()
