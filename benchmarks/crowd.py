"""Thousands of streams that wait at once on one web process."""

import asyncio
import resource
import time
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.load import Answer, Client, chat_body
from benchmarks.systems import System, set_engine

TOKENS = 4
PATIENCE = 90  # seconds for all the replies, once the engine runs


@dataclass
class Crowd:
    whole: int
    failed: int  # the rest were still on their way after PATIENCE
    megabytes: float
    slowest_probe: float  # seconds
    arrival_cpu: float  # seconds
    drain_cpu: float


async def gather_crowd(system: System, engine: System, streams: int) -> Crowd:
    """The engine starts nothing until every stream is in and has waited for six seconds."""
    set_engine(engine, hold=True)
    keys, clients, replies = system.keys(100), [], []
    began = system.cpu_seconds()
    for number in range(streams):
        clients.append(await Client.open(system.url, keys[number % len(keys)]))
        replies.append(clients[-1].send("/v1/chat/completions", chat_body(TOKENS, stream=True)))
    # They are all in once the system has stopped working on them.
    arrived = began
    for _ in range(PATIENCE):
        await asyncio.sleep(1)
        before, arrived = arrived, system.cpu_seconds()
        if arrived - before < 0.4:
            break
    prober, slowest, deadline = await Client.open(system.url), 0.0, time.perf_counter() + 6
    while time.perf_counter() < deadline:
        slowest = max(slowest, (await prober.send(system.probe)).seconds)
        await asyncio.sleep(0.02)
    megabytes, released = system.megabytes(), system.cpu_seconds()
    set_engine(engine)
    await asyncio.wait(replies, timeout=PATIENCE)
    whole = sum(map(_is_whole, replies))
    failed = sum(reply.done() for reply in replies) - whole
    drained = system.cpu_seconds()
    for client, reply in zip(clients, replies, strict=True):
        reply.cancel()
        client.close()
    prober.close()
    return Crowd(whole, failed, megabytes, slowest, arrived - began, drained - released)


def _is_whole(reply: asyncio.Future[Answer]) -> bool:
    with suppress(RuntimeError, ConnectionError, asyncio.InvalidStateError):
        return bool(reply.result().check(TOKENS))
    return False


def raise_file_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536) if hard > 0 else 65536, hard))
