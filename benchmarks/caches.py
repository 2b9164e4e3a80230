"""What saved prompts, document caches and the rest gain on a real llama-server.

    python -m benchmarks.caches [restart] [mixed] [steady] [unrelated] [--scale 0.25] [--scripted]

restart    a 2,000-token prefix, cold and after the engine and the gateway have restarted
mixed      agents, chats and document readers on 2 slots, with an engine restart halfway
steady     the same with no restart
unrelated  a load with nothing to reuse

Each load runs through the gateway and then directly, on a new engine with the same flags, RAM cache on.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import requests

from benchmarks.caches_loads import (
    MIXED,
    STREAMED,
    UNRELATED,
    Direct,
    Sizes,
    ThroughGateway,
    clients,
    message,
    prose,
)
from llm_server.store.folding import fold
from llm_server.store.usage import recent_requests
from tests.support.gateway import Gateway, sse_data
from tests.support.parts import llama_server, redis_server, wait_until
from tests.support.scripted import ScriptedEngine

SOURCES = {
    "hit": "response cache",
    "document": "document states",
    "saved": "saved prompts",
    "": "slot affinity",
}


def say(text):
    print(text, flush=True)


@contextmanager
def engine_for(options, context):
    with tempfile.TemporaryDirectory() as folder:
        if options.scripted:
            engine = ScriptedEngine(
                context=context, state_dir=folder, reply=itertools.repeat(" word"), pace=0.001
            )
        else:
            args = ["--cache-ram", 8192, "--metrics", *options.engine_args.split()]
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
    """The prompt tokens that the engine says it has evaluated since it was last asked, or started."""
    if isinstance(engine, ScriptedEngine):
        count, engine.evaluated = engine.evaluated, 0
        return count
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

    def __init__(self, name, engine, running, restart):
        self.halves, self.counted = [], 0
        for half in range(1 + restart):
            if half:
                engine.stop()
                engine.start()
            started = time.perf_counter()
            with ThreadPoolExecutor(len(running)) as pool:
                answers = [*itertools.chain(*pool.map(lambda client: self._drain(client, restart), running))]
            self.halves.append((time.perf_counter() - started, answers))
            self.counted += engine_count(engine)
        self.seconds = sum(seconds for seconds, _ in self.halves)
        self.answers = [answer for _, answers in self.halves for answer in answers]
        self.evaluated = sum(answer.evaluated for answer in self.answers)
        say(
            f"\n  {name}: {self.seconds:.1f} s; {self.evaluated} tokens evaluated"
            f" ({self.counted} by the engine's counter)"
            f" of {sum(answer.prompt for answer in self.answers)} in prompts;"
            f" {sum(answer.written for answer in self.answers if not answer.hit)} written"
        )

    @staticmethod
    def _drain(client, halt):
        answers = []
        for answer in client:
            if answer is None and halt:
                break
            if answer:
                print(".", end="", flush=True)
                answers.append(answer)
        return answers


def load_part(options, size, kinds, restart):
    with engine_for(options, size(2048)) as engine, gateway_for(engine, size) as gateway:
        running = clients(kinds, lambda: ThroughGateway(gateway.url, size, gateway.new_key()))
        through = Trial("gateway", engine, running, restart)
        sources = sources_of(gateway, through.answers)
    with engine_for(options, size(2048)) as engine:
        direct = Trial("direct", engine, clients(kinds, lambda: Direct(engine.url, size)), restart)
    say(f"  the gateway finishes {direct.seconds / through.seconds:.2f} times sooner")
    say(f"  and evaluates {direct.evaluated / through.evaluated:.2f} times fewer tokens")
    if restart:
        for name, ours, theirs in zip(("before", "after"), through.halves, direct.halves, strict=True):
            tokens = [sum(answer.evaluated for answer in answers) for _, answers in (ours, theirs)]
            say(f"  {name} the restart: {ours[0]:.1f} s against {theirs[0]:.1f}")
            say(f"    {tokens[0]} tokens evaluated against {tokens[1]}")
    if kinds is MIXED:
        report_shares(through.answers, direct.answers, sources)


def sources_of(gateway, answers):
    """Where each answer's reused tokens came from, by the gateway's own record."""

    def recorded():
        fold(gateway.store)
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


PARTS = {
    "restart": restart_part,
    "mixed": lambda options, size: load_part(options, size, MIXED, restart=True),
    "steady": lambda options, size: load_part(options, size, MIXED, restart=False),
    "unrelated": lambda options, size: load_part(options, size, UNRELATED, restart=False),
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
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--scripted", action="store_true", help="a fake engine with no RAM cache, to try the script"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    for name in options.parts or PARTS:
        say(f"{name} (scale {options.scale:g}, {'scripted' if options.scripted else 'llama-server'})")
        PARTS[name](options, Sizes(options.scale))


if __name__ == "__main__":
    main()
