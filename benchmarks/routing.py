"""Routing to the cache: prompt tokens reused over four engines, and the time to the first token.

    python -m benchmarks.routing --trace conversation_trace.jsonl    # simulated engines, beside vllm-router
    python -m benchmarks.routing --engines URL URL                   # real ones that report cached_tokens

Each system has engines of its own, and all run side by side.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import string
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import msgspec
import requests

from benchmarks.load import Answer, Client, percentile
from benchmarks.systems import System, ours, simulated_vllm, vllm_router
from benchmarks.tables import show
from tests.support.parts import wait_until

ENGINES = 4
CONTEXT = 200_000
TRACE_BLOCK = 512  # tokens
SHRINK, SPEED_UP = 4, 5  # prompts are so many times shorter than the trace's, and time so many times faster
OUTPUT_SHRINK = 32
BURST_SECONDS = 3 / SPEED_UP  # the trace has its requests in bursts, 3 s apart
TRACE_CACHE = 4500 * TRACE_BLOCK // SHRINK  # each engine's, in tokens
TRACE_ENGINE = {
    "slots": 64,
    "pace": 0.01,
    "cache_tokens": TRACE_CACHE,
}
CHATS, REAL_CHATS, TURNS = 150, 8, 8
CHAT_ENGINE = {"slots": 4, "pace": 0.005, "read_pace": 0.00002, "cache_tokens": 80_000}
_WORDS = [" " + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=3)]


@dataclass(frozen=True)
class Traced:
    seconds: float
    blocks: list[int]
    output: int


@cache
def text_of(seed: object, tokens: int) -> str:
    return "".join(random.Random(str(seed)).choices(_WORDS, k=tokens))


def read_trace(path: Path, minutes: float) -> list[Traced]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        Traced(row["timestamp"] / 1000 / SPEED_UP, row["hash_ids"], 1 + row["output_length"] // OUTPUT_SHRINK)
        for row in rows
        if row["timestamp"] < minutes * 60_000
    ]


def reuse_with_one_cache(trace: Sequence[Traced]) -> float:
    """Worked out, since one engine with all the load would fall ever further behind."""
    held: OrderedDict[int, None] = OrderedDict()
    reused = 0
    for request in trace:
        reused += len(list(itertools.takewhile(held.__contains__, request.blocks)))
        for block in reversed(request.blocks):
            held[block] = None
            held.move_to_end(block)
        while len(held) * TRACE_BLOCK // SHRINK > ENGINES * TRACE_CACHE:
            held.popitem(last=False)
    return reused / sum(len(request.blocks) for request in trace)


async def stream(url: str, key: str, tokens: int, **fields: object) -> Answer:
    client = await Client.open(url, key)
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    body = {"model": "chat", "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    answer = await client.send(path, msgspec.json.encode(body | fields))
    client.close()
    if answer.status != 200 or b'"usage"' not in answer.body:
        raise RuntimeError(f"not a whole reply: {answer.status} {bytes(answer.body[-300:])!r}")
    return answer


async def replay(trace: Sequence[Traced], system: System, *, as_chat: bool = False) -> list[Answer]:
    (key,) = system.keys(1)  # the trace has no users

    async def send(request: Traced) -> Answer:
        await asyncio.sleep(request.seconds)
        text = "".join([text_of(block, TRACE_BLOCK // SHRINK) for block in request.blocks])
        prompt = {"messages": [{"role": "user", "content": text}]} if as_chat else {"prompt": text}
        return await stream(system.url, key, request.output, **prompt)

    return await asyncio.gather(*map(send, trace))


async def chats(system: System, count: int, at_once: int, opening: int, turn: int) -> list[Answer]:
    """The chats take turns in a new order in each round. Each is an account's."""
    keys, draw, answers = system.keys(count), random.Random(0), []

    async def speak(numbers: Iterator[int], turns: int) -> None:
        for number in numbers:
            messages = [{"role": "user", "content": text_of(("chat", number), opening)}]
            for earlier in range(turns):
                messages.append({"role": "assistant", "content": "I see."})
                messages.append({"role": "user", "content": text_of((number, earlier), turn)})
            answers.append(await stream(system.url, keys[number], 4, messages=messages))

    for turns in range(TURNS):
        numbers = iter(draw.sample(range(count), count))
        await asyncio.gather(*[speak(numbers, turns) for _ in range(at_once)])
    return answers


def reuse(answers: Sequence[Answer]) -> float:
    """By the engines' own counts."""

    def total(field: bytes) -> int:
        return sum(int(count) for each in answers for count in re.findall(rb'"%s":(\d+)' % field, each.body))

    return total(b"cached_tokens") / total(b"prompt_tokens")


@contextmanager
def in_front_of(urls: Sequence[str], policy: str, slots: int, context: int = CONTEXT) -> Iterator[System]:
    """This gateway, or vllm-router with a `policy`."""
    if policy:
        with vllm_router(*urls, policy=policy) as router:
            yield router
        return
    backends = [{"url": url, "slots": slots, "context": context, "kind": "vllm"} for url in urls]
    with ours("", slots, models={"chat": {"backends": backends}}) as gateway:
        stats = partial(requests.get, f"{gateway.url}/stats", timeout=30)
        wait_until(lambda: stats().json()["models"][0]["slots"] == slots * len(urls), interval=0.2)
        yield gateway


Load = Callable[[System], Awaitable[list[Answer]]]


def compare(title: str, runs: dict[str, tuple[str, Load]], engine: dict[str, float], possible: float) -> None:
    """`runs` has a policy and a load for each row."""
    with ExitStack() as stack:
        engines = {
            name: [stack.enter_context(simulated_vllm(**engine)) for _ in range(ENGINES)] for name in runs
        }
        systems = [
            stack.enter_context(
                in_front_of([each.url for each in engines[name]], policy, int(engine["slots"]))
            )
            for name, (policy, _) in runs.items()
        ]

        async def start_in_turn(number: int, load: Load) -> list[Answer]:
            await asyncio.sleep(
                number * BURST_SECONDS / len(runs)
            )  # or their bursts would compete for the CPU
            return await load(systems[number])

        async def together() -> list[list[Answer]]:
            return await asyncio.gather(
                *[start_in_turn(n, load) for n, (_, load) in enumerate(runs.values())]
            )

        rows = {}
        for name, answers in zip(runs, asyncio.run(together()), strict=True):
            totals = [requests.get(f"{each.url}/totals", timeout=30).json() for each in engines[name]]
            shares = [[each.get(field, 0) for each in totals] for field in ("requests", "prompt_tokens")]
            waits = [1000 * (answer.arrivals[0] - answer.sent) for answer in answers]
            times = statistics.mean(waits), percentile(waits, 0.5), percentile(waits, 0.99)
            rows[name] = [
                f"{reuse(answers):.1%}",
                f"{reuse(answers) / possible:.0%}",
                " and ".join(f"{max(each) / statistics.mean(each):.2f}" for each in shares),
                *(f"{ms:.0f}" for ms in times),
            ]
    columns = ["Reused", f"Of {possible:.1%}", "Busiest engine over the mean: requests and tokens"]
    show(title, [*columns, "First token, mean ms", "p50", "p99"], rows)


def on_trace(path: Path, minutes: float, read_rate: float, policies: Sequence[str]) -> None:
    trace = read_trace(path, minutes)
    load = partial(replay, trace)
    runs: dict[str, tuple[str, Load]] = {"Here": ("", load)}
    runs |= {f"vllm-router, {policy}": (policy, load) for policy in policies}
    if not policies:
        runs["Here, each prompt as one chat message"] = "", partial(load, as_chat=True)
    engine = TRACE_ENGINE | {"read_pace": SHRINK / SPEED_UP / read_rate}
    compare(f"{len(trace):,} requests of the trace", runs, engine, reuse_with_one_cache(trace))


def on_chats() -> None:
    load = partial(chats, count=CHATS, opening=600, turn=100)
    with simulated_vllm(
        **CHAT_ENGINE | {"slots": 16, "cache_tokens": ENGINES * CHAT_ENGINE["cache_tokens"]}
    ) as one:
        possible = reuse(asyncio.run(load(one, at_once=8)))
    runs: dict[str, tuple[str, Load]] = {
        f"Here, {count} at once": ("", partial(load, at_once=count)) for count in (4, 16, 64)
    }
    runs["vllm-router, round_robin, 16 at once"] = "round_robin", partial(load, at_once=16)
    compare(f"{CHATS} chats on {ENGINES * CHAT_ENGINE['slots']} slots", runs, CHAT_ENGINE, possible)


def on_real_engines(urls: Sequence[str]) -> None:
    with in_front_of(urls, "", slots=4, context=1536) as gateway:
        answers = asyncio.run(chats(gateway, count=REAL_CHATS, at_once=2, opening=300, turn=5))
    found = [reuse([answer]) > 0.5 for answer in answers[REAL_CHATS:]]
    print(f"{reuse(answers):.1%} reused; {sum(found)} of {len(found)} later turns found their prefix")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trace", type=Path, help="Mooncake's JSON lines; without it, interleaved chats are run"
    )
    parser.add_argument("--minutes", type=float, default=10, help="of the trace")
    parser.add_argument("--read-rate", type=float, default=12_000, help="each engine's, in tokens a second")
    parser.add_argument("--policies", nargs="*", default=["round_robin", "cache_aware"], help="vllm-router's")
    parser.add_argument("--engines", nargs="+", metavar="URL", help="real vLLM processes with one model")
    options = parser.parse_args()
    if options.engines:
        on_real_engines(options.engines)
    elif options.trace:
        on_trace(options.trace, options.minutes, options.read_rate, options.policies)
    else:
        on_chats()


if __name__ == "__main__":
    main()
