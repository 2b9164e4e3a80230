"""How many prompt tokens an engine must read again over a long chat: stepped cuts beside a sliding window.

Run `python -m benchmarks.trimming`. A real llama-server renders and tokenizes every prompt; the tokens to
recompute are those after the longest start that a prompt shares with the one before it.
"""

import functools
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import requests

from llm_server.backends import discover
from llm_server.config import BackendConfig, CacheConfig, ModelConfig
from llm_server.generation import Call, EngineInfo, Message, Request
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.prepare import Prepared, prepare
from tests.support.parts import llama_server

CONTEXT, TURNS, TURN_TOKENS = 4096, 200, 100
TEXT = (
    "The ferry leaves at seven, unless fog closes the harbour. Could you check whether my ticket still holds "
    "on a later crossing? Passengers with bicycles board first, and the kitchen serves soup until midnight."
)
MODEL, CACHE = ModelConfig(), CacheConfig()


def conversation(count: Callable[[Call], int]) -> list[Message]:
    """Each exchange is 100 tokens by the engine's count, the template's share included."""
    chance, words = random.Random(0), TEXT.split()
    messages = [Message.of("system", "You are the help desk of a ferry line. Answer briefly.")]
    for _ in range(2 * TURNS):
        text = ""
        while count(Call(prompt=text)) < TURN_TOKENS // 2 - 6:
            text += " ".join(chance.choices(words, k=1 if text else 28)) + " "
        messages.append(Message.of("user" if len(messages) % 2 else "assistant", text.strip()))
    return messages


def sliding(messages: list[Message], tokens: Callable[[Call], list[int]], budget: int) -> Iterator[Call]:
    start = 1
    for end in range(2, len(messages), 2):
        while len(tokens(call := Call((messages[0], *messages[start:end])))) > budget:
            start += 2
        yield call


def recomputed(prompts: list[list[int]]) -> int:
    shared = 0
    for before, after in itertools.pairwise(prompts):
        shared += sum(itertools.takewhile(bool, map(int.__eq__, before, after)))
    return sum(map(len, prompts)) - shared


def fit(
    messages: list[Message], info: EngineInfo, count: Callable[[Call], int], limit: int | None
) -> Prepared:
    request = Request("m", tuple(messages), max_tokens=limit)
    return prepare(request, MODEL, CACHE, [info], max_output=None, count=count, tokenizer=Tokenizer())


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, llama_server(folder, slots=1, context=CONTEXT) as engine:
        backend, info = discover(BackendConfig(engine.url))
        counts = 0

        def count(call: Call) -> int:
            nonlocal counts
            counts += 1
            return backend.count(call, info)

        @functools.cache
        def tokens(call: Call) -> list[int]:
            body = {"content": backend.render(call, info)}
            return list(requests.post(f"{engine.url}/tokenize", json=body, timeout=60).json()["tokens"])

        messages, met = conversation(count), True
        print(f"{TURNS} turns, {count(Call(tuple(messages)))} tokens in all, context {CONTEXT}")
        print("max_tokens  budget  sliding  stepped  fewer  budget used  counts a turn")
        for limit in (None, 256):
            budget, counts = CONTEXT - (limit or CONTEXT // 4), 0
            ours = [fit(messages[:end], info, count, limit) for end in range(2, len(messages), 2)]
            per_turn = counts / TURNS
            stepped = recomputed([tokens(result.work.calls[0]) for result in ours])
            slid = recomputed([tokens(call) for call in sliding(messages, tokens, budget)])
            used = statistics.mean(result.prompt_tokens for result in ours if result.trimmed) / budget
            ratio = slid / stepped
            print(
                f"{limit!s:>10} {budget:7} {slid:8} {stepped:8} {ratio:5.1f}x {used:12.0%} {per_turn:14.2f}"
            )
            met &= ratio >= 5 and used >= 0.7

        print("\nmessages  megabytes  CPU ms  counts")
        for length in (2, 10_000, 100_000):
            history = [Message.of(("assistant", "user")[n % 2], TEXT[:100]) for n in range(1, length)]
            counts, repeats, began = 0, max(20_000 // length, 3), time.process_time()
            for _ in range(repeats):
                fit(history, info, count, None)
            spent = (time.process_time() - began) / repeats
            print(
                f"{len(history):8} {len(history) / 10_000:10.1f} {1000 * spent:7.3f} {counts / repeats:7.0f}"
            )
        backend.close()
    print("\nTargets (5x fewer, 70% used):", "met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
