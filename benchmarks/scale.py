"""What ten times the usual size costs, what a huge request does to others, and what Redis spends."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

import msgspec

from benchmarks.crowd import gather_crowd, raise_file_limit
from benchmarks.load import Answer, Client, gaps, keep_asking, percentile
from benchmarks.systems import System, ours, set_engine, simulated_engine
from llm_server.usage.aggregation import aggregate

CHAT = "/v1/chat/completions"
GPU_TOKENS_A_SECOND, REPLY_TOKENS = 2500, 300


def history(megabytes: int) -> bytes:
    turns = [
        {
            "role": ("user", "assistant")[number % 2],
            "content": f"Turn {number}. " + "Some plain words here. " * 20,
        }
        for number in range(megabytes * 2000 + 1)
    ]
    return msgspec.json.encode({"model": "chat", "messages": turns, "max_tokens": 4})


def peak_megabytes(system: System) -> float:
    def peak(pid: int) -> int:
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    return sum(peak(process.pid) for process in system.processes()) * 1024 / 1e6


async def send_all(system: System, bodies: list[bytes], pause: float = 0) -> list[Answer]:
    client, answers = await Client.open(system.url, *system.keys(1)), []
    for body in bodies:
        await asyncio.sleep(pause)
        answers.append((await client.send(CHAT, body)).check(4))
    client.close()
    return answers


def long_histories(engine: System) -> None:
    for megabytes in (1, 10):
        with ours(engine.url, 8) as system:
            asyncio.run(send_all(system, [history(0)]))
            before = peak_megabytes(system)
            answers = asyncio.run(send_all(system, [history(megabytes)] * 5))
            ms = 1000 * statistics.median(answer.seconds for answer in answers)
            print(
                f"history of {megabytes} MB: {ms:.0f} ms, "
                f"{peak_megabytes(system) - before:.0f} MB more at the peak"
            )


def long_queues(engine: System) -> None:
    for streams in (1000, 10_000):
        with ours(engine.url, 8) as system:
            before = system.megabytes()
            crowd = asyncio.run(gather_crowd(system, engine, streams))
            cpu, memory = (
                (crowd.arrival_cpu + crowd.drain_cpu) / streams,
                (crowd.megabytes - before) / streams,
            )
            print(
                f"{streams:,} waiting: {cpu * 1000:.2f} ms of CPU and "
                f"{memory * 1000:.0f} KB each, {crowd.whole:,} whole"
            )


def many_keys(engine: System) -> None:
    async def ask_with_each(system: System, keys: list[str]) -> None:
        for key in keys:
            client = await Client.open(system.url, key)
            await client.chat(4)
            client.close()

    for count in (1000, 10_000):
        with ours(engine.url, 8) as system:
            assert system.store
            redis = system.store.redis
            memory, keys = redis.info("memory")["used_memory"], system.keys(count)
            began = time.perf_counter()
            asyncio.run(ask_with_each(system, keys))
            ms, grown = (
                1000 * (time.perf_counter() - began) / count,
                redis.info("memory")["used_memory"] - memory,
            )
            print(
                f"{count:,} keys, each used once: {ms:.2f} ms a request, "
                f"{grown / count / 1000:.1f} KB of Redis each"
            )


def streams_beside(system: System, bodies: list[bytes]) -> list[float]:
    async def both() -> list[float]:
        streams = keep_asking(system.url, system.keys(8), 0.1, lambda client: client.chat(200, stream=True))
        return gaps((await asyncio.gather(streams, send_all(system, bodies, 0.4)))[0])

    return asyncio.run(both())


def huge_neighbour(engine: System) -> None:
    with ours(engine.url, 64) as system:
        set_engine(engine, pace=0.02)
        for label, bodies in (("alone", []), ("beside 10 MB requests", [history(10)] * 4)):
            seen = streams_beside(system, bodies)
            print(
                f"gap between tokens {label}: p99 {1000 * percentile(seen, 0.99):.0f} ms, "
                f"longest {1000 * max(seen):.0f} ms"
            )


def redis_cost(engine: System) -> None:
    """The target is for 64 streams. More show how much of the cost is the same under any load."""
    for streams in (64, 192):
        redis_cost_with(engine, streams)


def redis_cost_with(engine: System, streams: int) -> None:
    with ours(engine.url, streams) as system:
        assert system.store
        store, redis, keys = system.store, system.store.redis, system.keys(streams)

        def spent(seconds: float, ask: Callable[[Client], Awaitable[Answer]], spread: float) -> float:
            """Redis's CPU for each request."""
            aggregate(store)  # so that the last load's ledger does not count for this one
            before = redis.info("cpu")
            answers = asyncio.run(keep_asking(system.url, keys, seconds, ask, spread))
            aggregate(store)
            after = redis.info("cpu")
            return sum(after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user")) / len(
                answers
            )

        set_engine(engine)
        spent(1, lambda client: client.chat(16, temperature=0), 0)  # Redis first has to load the scripts
        request = spent(5, lambda client: client.chat(16, temperature=0), 0)
        set_engine(engine, pace=0.02)
        token = (spent(1, lambda client: client.chat(400, stream=True), 0.5) - request) / 400
        for_a_gpu = GPU_TOKENS_A_SECOND * (token + request / REPLY_TOKENS)
        print(
            f"Redis's CPU with {streams} streams: {request * 1e6:.0f} us a request, "
            f"{token * 1e6:.1f} us a streamed token, so half a core fronts {0.5 / for_a_gpu:.1f} GPUs"
        )


def main() -> None:
    every = (long_histories, long_queues, many_keys, huge_neighbour, redis_cost)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    wanted = parser.parse_args().parts
    raise_file_limit()
    with simulated_engine() as engine:
        for name in wanted:
            set_engine(engine)
            parts[name](engine)


if __name__ == "__main__":
    main()
