"""The fair queue, beside the same load sent straight to an engine that serves in order of arrival."""

import asyncio
import random
import statistics
import tempfile
import time

from benchmarks.load import Answer, Client, ask_once, keep_asking, percentile
from benchmarks.systems import TIER, System, ours, set_engine, simulated_engine
from tests.support.parts import redis_server
from tests.support.scheduler import Scheduler

SLOTS = 4
PACE = 0.01
# weight, prompt words, reply tokens
USERS = [(1, 20, 4), (1, 200, 40), (2, 20, 4), (4, 200, 40)]


def waited(answer: Answer) -> float:
    return answer.arrivals[0] - answer.sent - PACE


async def flood(system: System) -> float:
    """The p95 wait of one key's occasional requests while another keeps 200 in flight."""
    heavy, light = system.keys(2)
    draw = random.Random(1)
    flooding = asyncio.create_task(
        keep_asking(
            system.url, [heavy] * 200, 14, lambda client: client.chat(draw.randint(10, 30), stream=True), 0.5
        )
    )
    asked = []
    await asyncio.sleep(1)
    for _ in range(30):
        asked.append(asyncio.create_task(ask_once(system.url, light, 20, stream=True)))
        await asyncio.sleep(0.4)
    waits = [waited(answer) for answer in await asyncio.gather(*asked)]
    await flooding
    return percentile(waits, 0.95)


async def shares(system: System) -> list[float]:
    """Each backlogged key's charged tokens, over what its weight entitles it to."""
    begin, seconds = time.perf_counter(), 25

    async def served(weight: int, words: int, tokens: int) -> int:
        keys = system.keys(1, f"weight{weight}") * 12
        text = " ".join(["cat"] * words)
        answers = await keep_asking(system.url, keys, seconds, lambda client: client.chat(tokens, text))
        return sum(words + 2 * tokens for answer in answers if 2 < answer.ended - begin < seconds)

    service = await asyncio.gather(*[served(*user) for user in USERS])
    each = sum(service) / sum(weight for weight, _, _ in USERS)
    return [got / (weight * each) for got, (weight, _, _) in zip(service, USERS, strict=True)]


async def estimate_error(system: System) -> float:
    """The median error of x-queue-estimated-wait, for keys with 1 to 16 mixed requests in flight."""
    draw, begin = random.Random(2), time.perf_counter()
    keys = [key for count in (16, 8, 4, 2, 1, 1, 1, 1) for key in system.keys(1) * count]

    async def ask(client: Client) -> Answer:
        return await client.chat(draw.randint(10, 30), stream=True)

    answers = [
        answer for answer in await keep_asking(system.url, keys, 30, ask, 1) if 8 < answer.sent - begin < 26
    ]
    return statistics.median(
        abs(float(answer.header("x-queue-estimated-wait")) - waited(answer)) / waited(answer)
        for answer in answers
    )


def choice_microseconds(redis_url: str, waiting: int, accounts: int) -> float:
    """Redis's own time for the step that ends one job and chooses the next."""
    queue = Scheduler(redis_url, a=SLOTS)
    for number in range(waiting + SLOTS):
        queue.submit(f"user{number % accounts}")
    running, times = queue.start(), []
    for _ in range(500):
        lease, job, _ = running.pop(0)
        queue.redis.config_resetstat()
        queue.finish(lease)
        times.append(queue.redis.info("commandstats")["cmdstat_evalsha"]["usec"])
        queue.submit(job.account)
        running += queue.start()
    queue.redis.flushall()
    return statistics.median(times)


def main() -> None:
    tiers = {f"weight{weight}": TIER | {"weight": weight} for weight, _, _ in USERS}
    with simulated_engine() as engine, ours(engine.url, SLOTS, tiers=tiers) as gateway:
        set_engine(engine, slots=SLOTS, pace=PACE)
        direct, fair = (asyncio.run(flood(system)) for system in (engine, gateway))
        print(f"p95 wait in a flood: {direct:.2f} s direct, {fair:.3f} s here, {direct / fair:.0f}x")
        for name, system in (("direct", engine), ("here", gateway)):
            got = ", ".join(f"{share:.0%}" for share in asyncio.run(shares(system)))
            print(f"service over entitlement, {name}: {got} (target 90% to 110%)")
        print(f"median error of the estimated wait: {asyncio.run(estimate_error(gateway)):.0%} (target 25%)")
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as redis:
        for label, short, long in (("10 keys", 10, 10), ("a key each", 100, 10_000)):
            few, many = (
                choice_microseconds(redis.url, 100, short),
                choice_microseconds(redis.url, 10_000, long),
            )
            print(f"choosing the next job, {label}: {few:.0f} us with 100 waiting, {many:.0f} us with 10,000")


if __name__ == "__main__":
    main()
