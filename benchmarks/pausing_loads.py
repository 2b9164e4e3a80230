"""The loads of pausing.py. Each takes a gateway or a bare engine, and returns what its clients saw."""

import asyncio
import csv
import itertools
import json
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import requests

from benchmarks.batch import client_of
from benchmarks.load import Answer, Client, chat_body, percentile
from benchmarks.systems import System
from tests.support.parts import wait_until

CHAT = "/v1/chat/completions"
LIGHT_TOKENS = 16
HEAVY_CLIENTS = 3  # of the trace, who send half of its requests

_prompts = itertools.count()


@dataclass(frozen=True)
class Load:
    """Accounts that keep every slot busy."""

    title: str
    slots: int
    accounts: int
    in_flight: int  # requests of each account, or lines of its batch
    reply_tokens: int
    prompt_tokens: int = 50
    prompts: int = 1  # in each request
    batch: bool = False
    engine: dict[str, int] = field(default_factory=dict)  # settings of the simulated engine


@dataclass
class Crowded:
    delay_p95: float  # of the light user's first token, beyond that on the idle engine
    longest_delay: float
    light_requests: int
    tokens: int  # that reached any client
    least_share: float  # the tokens of the busy account that got the fewest, over the mean
    longest_silence: float  # for which one of the busy accounts got no token


def prompt(tokens: int) -> str:
    """No two begin alike."""
    return f"{next(_prompts)}:" + " cat" * (tokens - 1)


class Clients:
    """Streams, each on a connection of its own. `fields` go in every request."""

    def __init__(self, system: System, fields: dict[str, Any]) -> None:
        self.system, self.fields = system, fields
        self.answers: dict[str, list[Answer]] = defaultdict(list)  # by who asked; unfinished ones too

    async def stream(self, who: str, key: str, read: int, write: int, prompts: int = 1) -> Answer:
        fields = self.fields | {"stream": True}
        if prompts == 1:
            path, body = CHAT, chat_body(write, prompt(read), **fields)
        else:
            fields |= {"model": "chat", "prompt": [prompt(read) for _ in range(prompts)], "max_tokens": write}
            path, body = "/v1/completions", msgspec.json.encode(fields)
        client = await Client.open(self.system.url, key)
        try:
            done = client.send(path, body)
            self.answers[who].append(client.answer)
            return await done
        finally:
            client.close()

    def tokens_of(self, who: str) -> int:
        return sum(answer.body.count(b" word") for answer in self.answers[who])


async def crowd(clients: Clients, load: Load, seconds: float) -> Crowded:
    """A light user sends one short chat at a time, 1 to 5 s after the last, beside `load`."""
    light, *keys = clients.system.keys(1 + load.accounts)
    draw = random.Random(1)

    async def light_chat(who: str) -> None:
        (await clients.stream(who, light, 20, LIGHT_TOKENS)).check(LIGHT_TOKENS)

    async def light_user() -> None:
        while True:
            await asyncio.sleep(draw.uniform(1, 5))
            await light_chat("light")

    async def busy_user(key: str) -> None:
        while True:
            answer = await clients.stream(key, key, load.prompt_tokens, load.reply_tokens, load.prompts)
            answer.check(load.reply_tokens * load.prompts)

    for _ in range(3):
        await light_chat("idle")
    idle = statistics.median(_first_token(answer) for answer in clients.answers.pop("idle"))
    stop_batch = _start_batch(clients, load) if load.batch else None
    began = time.perf_counter()
    users = [light_user(), *[busy_user(key) for key in keys * load.in_flight if not load.batch]]
    await _run_until(asyncio.sleep(seconds), users)
    ended = time.perf_counter()
    delays = [_first_token(answer) - idle for answer in clients.answers["light"]]
    if stop_batch:
        stop_batch()
    tokens, silences = [clients.tokens_of(key) for key in keys], []
    for key in keys:
        times = sorted([began, ended, *[at for answer in clients.answers[key] for at in answer.arrivals]])
        silences += [later - earlier for earlier, later in itertools.pairwise(times)]
    least_share = min(tokens) / (statistics.mean(tokens) or 1)
    total = sum(tokens) + clients.tokens_of("light")
    return Crowded(percentile(delays, 0.95), max(delays), len(delays), total, least_share, max(silences))


async def over_a_kill(clients: Clients, streams: int, tokens: int, kill: Callable[[], None]) -> list[Answer]:
    """`kill` is called when every stream has begun, and they have a quarter of their tokens."""
    keys = clients.system.keys(streams)
    replies = asyncio.gather(*[clients.stream("all", key, 20, tokens) for key in keys])
    answers = clients.answers["all"]
    while clients.tokens_of("all") < streams * tokens / 4 or not all(each.arrivals for each in answers):
        await asyncio.sleep(0.05)
    if any(answer.ended for answer in answers):
        raise RuntimeError("a stream ended before the engine was killed")
    kill()
    return await replies


async def replay(clients: Clients, trace: Path, seconds: float, every: int) -> list[float]:
    """The light clients' times to a first token, for one in `every` of the first `seconds`' requests."""
    with trace.open(newline="") as file:
        rows = list(csv.DictReader(file))
    sent = Counter(row["client"] for row in rows)
    keys = dict(zip(sent, clients.system.keys(len(sent)), strict=True))
    heavy = dict(sent.most_common(HEAVY_CLIENTS))
    rows = [row for row in rows[::every] if float(row["seconds"]) < seconds]

    async def send(row: dict[str, str]) -> None:
        await asyncio.sleep(float(row["seconds"]))
        who, tokens = "heavy" if row["client"] in heavy else "light", int(row["output_tokens"])
        (await clients.stream(who, keys[row["client"]], int(row["prompt_tokens"]), tokens)).check(tokens)

    async def light_have_begun() -> None:
        wanted = sum(row["client"] not in heavy for row in rows)
        while sum(bool(answer.arrivals) for answer in clients.answers["light"]) < wanted:
            await asyncio.sleep(0.2)

    await _run_until(light_have_begun(), [send(row) for row in rows])
    return [_first_token(answer) for answer in clients.answers["light"]]


def _first_token(answer: Answer) -> float:
    """If none has come, the wait so far."""
    return (answer.arrivals[0] if answer.arrivals else time.perf_counter()) - answer.sent


async def _run_until(end: Awaitable[None], users: list[Any]) -> None:
    """Raises as soon as one of the users does."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(user) for user in users]
        await end
        for task in tasks:
            task.cancel()


def _start_batch(clients: Clients, load: Load) -> Callable[[], None]:
    """Returns, once the batch holds every slot, the function that cancels it."""
    client, lines = client_of(clients.system), []
    for number in range(load.in_flight):
        body = json.loads(chat_body(load.reply_tokens, prompt(load.prompt_tokens), **clients.fields))
        lines.append(json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}))
    file = client.files.create(file=("lines.jsonl", "\n".join(lines).encode()), purpose="batch")
    id = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    ).id
    wait_until(
        lambda: (
            requests.get(f"{clients.system.url}/stats", timeout=10).json()["queue"]["running"] == load.slots
        ),
        interval=0.1,
    )

    def cancel() -> None:
        with client:
            client.batches.cancel(id)

    return cancel
