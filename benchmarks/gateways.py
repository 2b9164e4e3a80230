"""This gateway beside the engine alone, the LiteLLM proxy and vllm-router, all on the same cores."""

import argparse
import asyncio
import functools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from benchmarks import chart, crowd, systems
from benchmarks.load import Answer, Client, gaps, keep_asking, percentile, span, with_spread
from benchmarks.systems import System, set_engine
from tests.support.parts import llama_server

Figures = dict[str, dict[str, list[float]]]  # measure -> system -> one value for each repeat
Start = Callable[[str, int, str], AbstractContextManager[System]]  # engine's URL, slots, kind

TOKENS = 16  # in a reply that is not streamed
PACE = 0.02
STARTS: dict[str, Start] = {
    "direct": lambda url, slots, kind: nullcontext(System(url)),
    "llm-server": systems.ours,
    "llm-server x2": functools.partial(systems.ours, server={"web_processes": 2}),
    "LiteLLM x1": lambda url, slots, kind: systems.litellm(url, 1),
    "LiteLLM x2": lambda url, slots, kind: systems.litellm(url, 2),
    "vllm-router": lambda url, slots, kind: systems.vllm_router(url),
}
UNITS = {
    "latency": "p50 latency, one client, ms",
    "requests": "Requests a second, 32 clients",
    "hits": "Cache hits a second, 32 clients",
    "token_cpu": "CPU for each streamed token, 64 streams, µs",
    "gap": "p99 gap between tokens, 64 streams, ms",
    "saturated": "Tokens a second, 8 saturated slots",
    "real": "Tokens a second, real llama-server",
    "memory": "Idle memory, RSS, MB",
    "pss": "Idle memory, PSS, MB",
}


def load(
    system: System, clients: int, seconds: float, tokens: int, spread: float = 0, **fields: object
) -> list[Answer]:
    keys = system.keys(clients)
    return asyncio.run(
        keep_asking(system.url, keys, seconds, lambda client: client.chat(tokens, **fields), spread)
    )


def measure_cost(name: str, system: System, engine: System, seconds: float, figures: Figures) -> None:
    set_engine(engine)
    # Temperature 0 makes each of these a lookup in the response cache, a miss, and a new entry.
    answers = load(system, 1, seconds, TOKENS, temperature=0)
    figures["latency"][name].append(1000 * statistics.median(answer.seconds for answer in answers))
    answers = load(system, 32, seconds, TOKENS, temperature=0)
    figures["requests"][name].append(len(answers) / span(answers))
    if system.store:
        answers = load(system, 32, seconds, TOKENS, temperature=0, text="The same question")
        figures["hits"][name].append(
            sum(answer.header("x-cache") == "hit" for answer in answers) / span(answers)
        )

    set_engine(engine, pace=PACE)
    keys, tokens = system.keys(64), round(seconds / PACE)
    before = system.cpu_seconds()
    answers = asyncio.run(
        keep_asking(system.url, keys, 1, lambda client: client.chat(tokens, stream=True), 0.5)
    )
    figures["token_cpu"][name].append(1e6 * (system.cpu_seconds() - before) / (tokens * len(answers)))
    figures["gap"][name].append(1000 * percentile(gaps(answers), 0.99))


def saturated(system: System, engine: System, seconds: float) -> float:
    """Sixteen clients keep eight slots full of jobs of ten tokens, which take 200 ms."""
    set_engine(engine, slots=8, pace=PACE)
    ends = sorted(answer.ended for answer in load(system, 16, seconds, 10, 0.2, stream=True))
    ends = ends[8 : 8 + (len(ends) - 17) // 8 * 8 + 1]  # whole rounds of the slots, without the first
    return 10 * (len(ends) - 1) / (ends[-1] - ends[0])


async def real_rate(system: System) -> float:
    """Four clients of one account keep two slots full: eight streamed replies of 48 tokens."""
    (key,) = system.keys(1)

    async def ask(number: int) -> list[Answer]:
        client, answers = await Client.open(system.url, key), []
        for turn in range(2):
            text = f"Count from {number}{turn} to 999 in words, and do not stop: one, two, three,"
            body = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 48}
            body |= {
                "temperature": 0.8,
                "stream": True,
                "logit_bias": {"2": -100, "0": -100},
            }  # it cannot end early
            answers.append(await client.send("/v1/chat/completions", json.dumps(body).encode()))
            if b'"finish_reason":"length"' not in answers[-1].body:
                raise RuntimeError(f"not a whole reply: {bytes(answers[-1].body[-300:])!r}")
            client.close()  # llama-server does not always take another request after a stream
            client = await Client.open(system.url, key)
        client.close()
        return answers

    answers = [answer for each in await asyncio.gather(*map(ask, range(4))) for answer in each]
    return 48 * len(answers) / span(answers)


def run_simulated(names: list[str], repeats: int, seconds: float, figures: Figures) -> None:
    """A machine's speed drifts, so all the systems stay up and take turns within each repeat."""
    with systems.simulated_engine() as engine, ExitStack() as stack:
        running = {}
        for name in names:
            system = running[name] = stack.enter_context(STARTS[name](engine.url, 64, "openai"))
            load(system, 1, 0.01, TOKENS)
            time.sleep(2)
            figures["memory"][name].append(system.megabytes())
            figures["pss"][name].append(system.proportional_megabytes())
            load(system, 32, 1, TOKENS, temperature=0)
        # Only this gateway is told how many slots there are.
        narrow = {
            name: stack.enter_context(STARTS[name](engine.url, 8, "openai"))
            for name in names
            if running[name].store
        }
        for repeat in range(repeats):
            for name, system in running.items():
                measure_cost(name, system, engine, seconds, figures)
                figures["saturated"][name].append(saturated(narrow.get(name, system), engine, seconds))
            print(f"repeat {repeat + 1} of {repeats} is done", flush=True)


def run_real(names: list[str], repeats: int, figures: Figures) -> None:
    """The engine's own speed drifts, so each system's run has a direct one next to it."""
    with tempfile.TemporaryDirectory() as folder, llama_server(folder, slots=2, context=512) as engine:
        asyncio.run(real_rate(System(engine.url)))
        for name in names:
            if name == "direct" or name.endswith("x2"):
                continue
            with STARTS[name](engine.url, 2, "llama.cpp") as system:
                for _ in range(repeats):
                    direct, through = (
                        asyncio.run(real_rate(System(engine.url))),
                        asyncio.run(real_rate(system)),
                    )
                    figures["real"]["direct"].append(direct)
                    figures["real"][name].append(through)
                    figures["real_share"][name].append(through / direct)


def report(figures: Figures, names: list[str]) -> None:
    print(f"\n| Median (least to most) | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for measure, unit in UNITS.items():
        cells = [with_spread(values) if any(values := figures[measure][name]) else "" for name in names]
        print(f"| {unit} | {' | '.join(cells)} |")

    def of(measure: str, name: str = "llm-server") -> float:
        return statistics.median(figures[measure][name] or [float("nan")])

    def peer(measure: str, best: Callable[..., float] = min) -> float:
        return best(of(measure, "LiteLLM x1"), of(measure, "LiteLLM x2"))

    added = (peer("latency") - of("latency", "direct")) / (of("latency") - of("latency", "direct"))
    hits = [of("hits", name) / of("requests", name) for name in ("llm-server", "llm-server x2")]
    memory = [of(measure, "LiteLLM x1") / of(measure) for measure in ("memory", "pss")]
    print(f"""
| Measure | Here | Must reach | Aim |
|---|---|---|---|
| Added p50 latency, against LiteLLM's | 1/{added:.1f} | 1/5 | 1/10 |
| Requests a second, against LiteLLM | {of("requests") / peer("requests", max):.1f}x | 5x | 10x |
| CPU for each token, against LiteLLM | 1/{peer("token_cpu") / of("token_cpu"):.1f} | 1/5 | 1/10 |
| Added to the p99 gap between tokens | {of("gap") - of("gap", "direct"):.1f} ms | 10 ms | |
| Cache hits a second, against misses | {hits[0]:.1f}x; {hits[1]:.1f}x with two web processes | 3x | 5x |
| Saturated slots, against direct | {of("saturated") / of("saturated", "direct"):.1%} | 97% | 99% |
| Real llama-server, against direct | {of("real_share"):.1%} | 95% | 99% |
| Idle memory, against LiteLLM | 1/{memory[0]:.1f} by RSS, 1/{memory[1]:.1f} by PSS | 1/2 | 1/3 |""")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument(
        "--parts", nargs="+", choices=(parts := ["simulated", "real", "crowd"]), default=parts
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each measurement")
    parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
    args = parser.parse_args()
    figures: Figures = defaultdict(lambda: defaultdict(list))
    if any(name.startswith(("LiteLLM", "vllm")) for name in args.systems):
        print(", ".join(f"{peer} {systems.version_of(peer)}" for peer in systems.PEERS))
    if "simulated" in args.parts:
        run_simulated(args.systems, args.repeats, args.seconds, figures)
    if "real" in args.parts:
        run_real(args.systems, args.repeats, figures)
    report(figures, args.systems)
    if args.chart:
        args.chart.write_text(chart.draw(figures), encoding="utf-8")
    if "crowd" in args.parts:
        crowd.report(
            {name: STARTS[name] for name in args.systems if name != "direct" and not name.endswith("x2")}
        )


if __name__ == "__main__":
    main()
