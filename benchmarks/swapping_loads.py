"""The loads of benchmarks/swapping.py, and the two simple ways of swapping that it compares with."""

import asyncio
import csv
import itertools
import random
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from benchmarks.load import Client
from benchmarks.systems import System
from llm_server.config import LimitsConfig

MAX_WAIT_SECONDS = LimitsConfig().max_wait_seconds  # then a request fails, as in the gateway
_TOKEN = re.compile(rb'"content":"[^"]')


@dataclass
class Served:
    account: str
    model: str
    sent: float
    wait: float  # for its first token
    ended: float
    ok: bool = True


Ask = Callable[[str, str, int], Awaitable[Served]]  # account, model, tokens


class _Streaming(Client):
    first_token = 0.0

    def data_received(self, data: bytes) -> None:
        if not self.first_token and _TOKEN.search(data):
            self.first_token = time.perf_counter()
        super().data_received(data)


def over_http(system: System, **fields: object) -> Ask:
    keys: dict[str, str] = {}

    async def ask(account: str, model: str, tokens: int) -> Served:
        if account not in keys:
            (keys[account],) = system.keys(1)
        messages = [{"role": "user", "content": "Count in words, and do not stop: one, two, three,"}]
        body = {
            "model": model,
            "messages": messages,
            "max_tokens": tokens,
            "stream": True,
            "temperature": 0.8,
        }
        client = await _Streaming.open(system.url, keys[account])
        assert isinstance(client, _Streaming)
        answer = await client.send("/v1/chat/completions", msgspec.json.encode(body | fields))
        client.close()
        ok = answer.status == 200 and b"data: [DONE]" in answer.body and b'"error"' not in answer.body
        return Served(
            account, model, answer.sent, (client.first_token or answer.ended) - answer.sent, answer.ended, ok
        )

    return ask


@dataclass
class Swapper:
    """A device in this process, with no HTTP to pay for. It evicts the idle model that was used longest ago.

    `in_order`: no request starts before one that came earlier. Otherwise, requests for a loaded model pass
    the others, so it is served until its queue is empty.
    """

    in_order: bool
    room: int
    slots: int
    load_seconds: float
    pace: float
    loads: int = 0
    _is_ready: dict[str, bool] = field(default_factory=dict)  # by model that has room, in order of last use
    _running: Counter[str] = field(default_factory=Counter)
    _queue: list[tuple[str, asyncio.Event]] = field(default_factory=list)

    async def ask(self, account: str, model: str, tokens: int) -> Served:
        sent, turn = time.perf_counter(), asyncio.Event()
        self._queue.append((model, turn))
        self._dispatch()
        with suppress(TimeoutError):
            await asyncio.wait_for(turn.wait(), MAX_WAIT_SECONDS)
        if not turn.is_set():
            self._queue.remove((model, turn))
            self._dispatch()
            return Served(account, model, sent, MAX_WAIT_SECONDS, time.perf_counter(), ok=False)
        wait = time.perf_counter() - sent + self.pace
        await asyncio.sleep(tokens * self.pace)
        self._running[model] -= 1
        self._is_ready[model] = self._is_ready.pop(model)
        self._dispatch()
        return Served(account, model, sent, wait, time.perf_counter())

    def _dispatch(self) -> None:
        for model, turn in self._queue[:]:
            if model not in self._is_ready:
                self._load(model)
            if self._is_ready.get(model) and self._running[model] < self.slots:
                self._queue.remove((model, turn))
                self._running[model] += 1
                turn.set()
            elif self.in_order:
                return

    def _load(self, model: str) -> None:
        wanted = () if self.in_order else {name for name, _ in self._queue}
        idle = [
            m for m, ready in self._is_ready.items() if ready and not self._running[m] and m not in wanted
        ]
        if len(self._is_ready) == self.room:
            if not idle:
                return
            del self._is_ready[idle[0]]
        self._is_ready[model] = False
        self.loads += 1
        asyncio.get_running_loop().call_later(self.load_seconds, self._loaded, model)

    def _loaded(self, model: str) -> None:
        self._is_ready[model] = True
        self._dispatch()


async def flood(ask: Ask, seconds: float, at_once: int, tokens: int, gap: float | None) -> list[Served]:
    """One account keeps `at_once` requests for model a in the system.

    Four others ask for b and c at random, on average every `gap` seconds between them, or never.
    """
    await ask("flooder", "a", 1)
    served: list[Served] = []
    deadline, draw = time.perf_counter() + seconds, random.Random(1)

    async def keep_asking(number: int) -> None:
        await asyncio.sleep(number / at_once)  # so that they do not all end at once
        while time.perf_counter() < deadline:
            served.append(await ask("flooder", "a", tokens))

    async def ask_once(number: int) -> None:
        served.append(await ask(f"other{number % 4}", "bc"[number % 2], tokens))

    async with asyncio.TaskGroup() as group:
        for number in range(at_once):
            group.create_task(keep_asking(number))
        for number in itertools.count():
            if not gap or time.perf_counter() + (pause := draw.uniform(0, 2 * gap)) > deadline:
                break
            await asyncio.sleep(pause)
            group.create_task(ask_once(number))
    return served


async def replay(ask: Ask, trace: Path, models: str, seconds: float) -> list[Served]:
    """Each of the trace's clients is an account, and always asks for the same one of `models`."""

    async def send(row: dict[str, str]) -> Served:
        await asyncio.sleep(float(row["seconds"]))
        client = int(row["client"])
        return await ask(f"client{client}", models[client % len(models)], max(1, int(row["output_tokens"])))

    rows = [row for row in csv.DictReader(trace.read_text().splitlines()) if float(row["seconds"]) < seconds]
    return await asyncio.gather(*map(send, rows))
