"""What saved prompts, document caches and the rest gain on a real llama-server.

    python -m benchmarks.caches [PART ...] [--scale 0.5] [--seconds 120]

restart    a 2,000-token prefix, cold and after the engine and the gateway have restarted
mixed      agents, chats and document readers on 2 slots, with an engine restart halfway
steady     the same with no restart
unrelated  500-token prompts with nothing to reuse
short      20-token questions, of which only the template's opening can be reused

Run `llm-server engine build` first. Each side has an engine of its own, with its default flags: the direct
one has llama-server's RAM cache, and the gateway's has none, as under `serve`. A load is cut into short
rounds, in which the two sides take turns, since a machine's speed drifts.
"""

import argparse
import itertools
import math
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import requests

from benchmarks.caches_loads import (
    MIXED,
    MIXED_ROUNDS,
    STREAMED,
    Direct,
    Sizes,
    ThroughGateway,
    clients,
    message,
    prose,
    questioner,
    stranger,
)
from benchmarks.tables import show
from llm_server.embedded.programs import built_folder
from llm_server.usage.aggregation import aggregate
from llm_server.usage.recent import recent_requests
from tests.support.gateway import Gateway, sse_data
from tests.support.parts import llama_server, program, redis_server, wait_until
from tests.support.scripted import ScriptedEngine

MOST_ROUNDS = 1000
SOURCES = {
    "hit": "response cache",
    "document": "document states",
    "saved": "saved prompts",
    "": "slot affinity",
}


def say(text):
    print(text, flush=True)


@contextmanager
def engine_for(options, context, ram_cache=False):
    with tempfile.TemporaryDirectory() as folder:
        if options.scripted:
            engine = ScriptedEngine(
                context=context, state_dir=folder, reply=itertools.repeat(" word"), pace=0.001
            )
        else:
            args = ["--cache-ram", 8192 if ram_cache else 0, "--metrics", *options.engine_args.split()]
            engine = llama_server(folder, context=context, threads=options.threads, args=args)
        with engine as running:
            yield running


@contextmanager
def gateway_for(engine, size):
    settings = {"prompt_cache": {"min_tokens": size(256)}, "limits": {"max_wait_seconds": 1800}}
    with (
        tempfile.TemporaryDirectory() as folder,
        redis_server(Path(folder, "redis")) as redis,
        Gateway(folder, redis.url, [engine], **settings) as gateway,
    ):
        yield gateway


def engine_count(engine):
    """The prompt tokens that the engine says it has evaluated since it started."""
    if isinstance(engine, ScriptedEngine):
        return engine.evaluated
    lines = requests.get(f"{engine.url}/metrics", timeout=60).text.splitlines()
    return next(
        round(float(line.split()[1])) for line in lines if line.startswith("llamacpp:prompt_tokens_total")
    )


def first_token(gateway, system, question):
    fields = {"max_tokens": 2, "ignore_eos": True} | STREAMED
    started, seconds = time.perf_counter(), None
    response = gateway.chat([message("system", system), message("user", question)], **fields)
    assert response.ok, response.text
    for event in sse_data(response):
        if event != "[DONE]" and event["choices"] and event["choices"][0]["delta"].get("content"):
            seconds = seconds or time.perf_counter() - started
        elif event != "[DONE]" and event.get("usage"):
            usage = event["usage"]
    return seconds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def restart_part(options, size):
    rng = random.Random(0)
    system = prose(rng, size(2000))
    with engine_for(options, size(2048) + 256) as engine, gateway_for(engine, size) as gateway:
        cold, prompt, _ = first_token(gateway, system, prose(rng, 10))
        say(f"  cold: first token after {cold:.2f} s, prompt of {prompt} tokens")
        say(f"  second use, which saves it: {first_token(gateway, system, prose(rng, 10))[0]:.2f} s")
        times, shares = [], []
        for _ in range(3):
            parts = [engine, *gateway.workers, *gateway.webs]
            for part in reversed(parts):
                part.stop()
            for part in parts:
                part.start()
            wait_until(lambda: gateway.chat("Hi", max_tokens=1).ok)
            seconds, prompt, cached = first_token(gateway, system, prose(rng, 10))
            times.append(seconds)
            shares.append(cached / prompt)
            say(f"  after a restart: {seconds:.2f} s, {cached} of {prompt} tokens reused")
    say(f"  reused: {min(shares):.1%} at least (target 95%)")
    say(f"  first token: {cold / statistics.median(times):.1f} times sooner, by the median (target 5)")


class Trial:
    """One load on one side. Its answers are in an order that both sides share."""

    def __init__(self, engine, running):
        self.engine, self._running = engine, running
        self.seconds, self.answers = [], []  # of each round
        self.counted = 0  # prompt tokens, by the engine's own counter

    def run_round(self, number, rounds):
        def share_of(client):
            start, end = (math.ceil(client.requests * each / rounds) for each in (number, number + 1))
            return list(itertools.islice(client.answers, end - start))

        before, started = engine_count(self.engine), time.perf_counter()
        with ThreadPoolExecutor(len(self._running)) as pool:
            self.answers.append([*itertools.chain(*pool.map(share_of, self._running))])
        self.seconds.append(time.perf_counter() - started)
        self.counted += engine_count(self.engine) - before

    def evaluated(self, rounds=slice(None)):
        return sum(answer.evaluated for answer in itertools.chain(*self.answers[rounds]))


def load_part(options, size, kinds, rounds, restart=False, seconds=math.inf):
    with (
        engine_for(options, size(2048), ram_cache=options.ram_cache) as ours,
        engine_for(options, size(2048), ram_cache=True) as theirs,
        gateway_for(ours, size) as gateway,
    ):
        sides = [
            (ours, lambda: ThroughGateway(gateway.url, size, gateway.new_key())),
            (theirs, lambda: Direct(theirs.url, size)),
        ]
        for _, new_side in sides:
            new_side().chat([message("user", "Warm up.")])
        through, direct = trials = [Trial(engine, clients(kinds, new_side)) for engine, new_side in sides]
        deadline = time.monotonic() + seconds
        for number in range(rounds):
            if number and number % 2 == 0 and time.monotonic() > deadline:
                break
            for trial in trials[:: -1 if number % 2 else 1]:
                if restart and number == rounds // 2:
                    trial.engine.stop()
                    trial.engine.start()
                trial.run_round(number, rounds)
            say(f"  round {number + 1}: {' | '.join(compared(through, direct, slice(number, number + 1)))}")
        report_rounds(through, direct, restart)
        if kinds is MIXED:
            answers = [[*itertools.chain(*trial.answers)] for trial in trials]
            report_shares(*answers, sources_of(gateway, answers[0]))


def compared(through, direct, rounds):
    seconds = [sum(trial.seconds[rounds]) for trial in (direct, through)]
    tokens = [trial.evaluated(rounds) for trial in (direct, through)]
    return [
        f"{seconds[0]:.1f} and {seconds[1]:.1f}: {seconds[0] / seconds[1]:.3f}x",
        f"{tokens[0]:,} and {tokens[1]:,}: {tokens[0] / max(tokens[1], 1):.2f}x",
    ]


def report_rounds(through, direct, restart):
    rows = {"The whole load": slice(None)}
    slid = [any(answer.slid for answer in answers) for answers in direct.answers]
    if any(slid) and not slid[0]:
        rows["Before trimming starts"] = slice(slid.index(True))
    if restart:
        rows["Before the restart"] = slice(len(slid) // 2)
    columns = ["Seconds, direct and here", "Prompt tokens evaluated, direct and here"]
    show("Rounds", columns, {name: compared(through, direct, rounds) for name, rounds in rows.items()})
    ratios = [theirs / ours for theirs, ours in zip(direct.seconds, through.seconds, strict=True)]
    say(
        f"\n  a round's ratio: median {statistics.median(ratios):.3f}, {min(ratios):.2f} to {max(ratios):.2f}"
    )
    if not any(slid):  # so the rounds are alike
        error = statistics.stdev(ratios) / math.sqrt(len(ratios))
        say(f"  its geometric mean: {statistics.geometric_mean(ratios):.3f}, standard error {error:.3f}")
    say(f"  by the engines' own counters: {direct.counted:,} and {through.counted:,} tokens")


def sources_of(gateway, answers):
    """Where each answer's reused tokens came from, by the gateway's own record."""

    def recorded():
        aggregate(gateway.store)
        entries = {entry.request: entry for entry in recent_requests(gateway.store)}
        return all(answer.id in entries for answer in answers) and entries

    entries = wait_until(recorded)
    return [SOURCES[answer.source or entries[answer.id].reuse] for answer in answers]


def report_shares(ours, theirs, sources):
    """Each request's saving has one cause. Trimming comes first: a slid window leaves nothing to reuse."""
    reused, saved = Counter(), Counter()
    for one, other, source in zip(ours, theirs, sources, strict=True):
        reused[source] += one.prompt - one.evaluated
        saved["trimming in steps" if other.slid else source] += other.evaluated - one.evaluated
    for title, counts in (("tokens that the gateway reused", reused), ("fewer tokens than direct", saved)):
        say(f"  {title}:")
        for name, count in counts.most_common():
            say(f"    {name:18} {count:7} {count / (counts.total() or 1):6.1%}")


def no_reuse_part(kind, options, size):
    load_part(options, size, [(kind, MOST_ROUNDS)] * 4, MOST_ROUNDS, seconds=options.seconds)


PARTS = {
    "restart": restart_part,
    "mixed": lambda options, size: load_part(options, size, MIXED, MIXED_ROUNDS, restart=True),
    "steady": lambda options, size: load_part(options, size, MIXED, MIXED_ROUNDS),
    "unrelated": partial(no_reuse_part, stranger),
    "short": partial(no_reuse_part, questioner),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="of every token count, the context's too")
    parser.add_argument(
        "--engine-args", default="", help='more flags for both sides, as --engine-args="-fa off"'
    )
    parser.add_argument("--seconds", type=float, default=120, help="for each load with nothing to reuse")
    parser.add_argument("--ram-cache", action="store_true", help="for the gateway's engine too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--scripted", action="store_true", help="a fake engine with no RAM cache, to try the script"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers are stopped too
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    engine = "scripted" if options.scripted else program("llama-server")
    if engine == built_folder() / "llama-server":
        engine = "the built engine"
    for name in options.parts or PARTS:
        say(f"\n{name} (scale {options.scale:g}, {engine})")
        PARTS[name](options, Sizes(options.scale))


if __name__ == "__main__":
    main()
