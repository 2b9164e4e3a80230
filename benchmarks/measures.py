"""The loads that every system is measured under. Each gives its figures by the name of the measure."""

import asyncio
import json
import statistics
import time

from benchmarks.load import Answer, Client, gaps, keep_asking, percentile, span
from benchmarks.systems import System, set_engine

TOKENS = 16  # in a reply that is not streamed
REAL_TOKENS = 24
PACE = 0.02


def load(
    system: System, clients: int, seconds: float, tokens: int, spread: float = 0, **fields: object
) -> list[Answer]:
    keys = system.keys(clients)
    return asyncio.run(
        keep_asking(system.url, keys, seconds, lambda client: client.chat(tokens, **fields), spread)
    )


def misses(system: System, engine: System, seconds: float) -> dict[str, float]:
    """Temperature 0 makes each of these a lookup in the response cache, a miss, and a new entry."""
    set_engine(engine)
    alone, together = (load(system, clients, seconds, TOKENS, temperature=0) for clients in (1, 32))
    return {
        "latency": 1000 * statistics.median(answer.seconds for answer in alone),
        "requests": len(together) / span(together),
    }


def hits(system: System, engine: System, seconds: float) -> dict[str, float]:
    """The same request again and again."""

    async def ask(client: Client) -> Answer:
        return await client.chat(TOKENS, "The same question", temperature=0)

    set_engine(engine)
    answers = asyncio.run(keep_asking(system.url, system.keys(32), seconds, ask))
    return {"hits": sum(answer.header("x-cache") == "hit" for answer in answers) / span(answers)}


def streams(system: System, engine: System, seconds: float) -> dict[str, float]:
    set_engine(engine, pace=PACE)
    keys, tokens = system.keys(64), round(seconds / PACE)
    before = system.cpu_seconds()
    answers = asyncio.run(
        keep_asking(system.url, keys, 1, lambda client: client.chat(tokens, stream=True), 0.5)
    )
    return {
        "token_cpu": 1e6 * (system.cpu_seconds() - before) / (tokens * len(answers)),
        "gap": 1000 * percentile(gaps(answers), 0.99),
    }


def saturated(system: System, engine: System, seconds: float) -> dict[str, float]:
    """Sixteen clients keep eight slots full of jobs of ten tokens, which take 200 ms."""
    set_engine(engine, slots=8, pace=PACE)
    ends = sorted(answer.ended for answer in load(system, 16, seconds, 10, 0.2, stream=True))
    ends = ends[8 : 8 + (len(ends) - 17) // 8 * 8 + 1]  # whole rounds of the slots, without the first
    return {"saturated": 10 * (len(ends) - 1) / (ends[-1] - ends[0])}


def real(system: System, engine: System) -> dict[str, float]:
    """The engine's share of a core shows whether a gateway leaves it idle, and hardly drifts."""
    began, before = time.perf_counter(), engine.cpu_seconds()
    rate = asyncio.run(_real_rate(system))
    return {"real": rate, "real_busy": (engine.cpu_seconds() - before) / (time.perf_counter() - began)}


async def _real_rate(system: System) -> float:
    """Tokens a second while four clients of one account keep two slots full, with two streams each."""
    (key,) = system.keys(1)

    async def ask(number: int) -> list[Answer]:
        answers = []
        for turn in range(2):
            text = f"Count from {number}{turn} to 999 in words, and do not stop: one, two, three,"
            body = {"model": "chat", "messages": [{"role": "user", "content": text}], "stream": True}
            # The bias keeps it from ending early.
            body |= {"max_tokens": REAL_TOKENS, "temperature": 0.8, "logit_bias": {"2": -100, "0": -100}}
            client = await Client.open(system.url, key)
            answers.append(await client.send("/v1/chat/completions", json.dumps(body).encode()))
            client.close()  # llama-server does not always take another request after a stream
            if b'"finish_reason":"length"' not in answers[-1].body:
                raise RuntimeError(f"not a whole reply: {bytes(answers[-1].body[-300:])!r}")
        return answers

    answers = [answer for each in await asyncio.gather(*map(ask, range(4))) for answer in each]
    return REAL_TOKENS * len(answers) / span(answers)
