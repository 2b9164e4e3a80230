"""The fair queue, beside the same load sent straight to an engine that serves in order of arrival."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time

from benchmarks.load import Answer, Client, ask_once, keep_asking, percentile
from benchmarks.systems import TIER, System, ours, set_engine, simulated_engine
from llm_server.accounts.keys import Accounts
from llm_server.accounts.teams import Team, Teams
from tests.support.parts import redis_server
from tests.support.scheduler import Scheduler

SLOTS = 4
PACE = 0.01
# weight, prompt words, reply tokens
USERS = [(1, 20, 4), (1, 200, 40), (2, 20, 4), (4, 200, 40)]
# members, weight, reply tokens
TEAMS = [(50, 1, 10), (2, 2, 20)]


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


async def team_shares(system: System) -> list[float]:
    """Each backlogged team's charged tokens, over what its weight entitles it to."""
    assert system.store
    store, begin, seconds = system.store, time.perf_counter(), 20

    async def served(members: int, weight: int, tokens: int) -> int:
        team = Team(f"of-{members}", weight)
        Teams(store).add(team)
        keys = [Accounts(store).create(f"{team.name}-{n}", team=team.name)[0] for n in range(members)]
        keys *= 100 // members
        answers = await keep_asking(system.url, keys, seconds, lambda client: client.chat(tokens, "cat"))
        return sum(1 + 2 * tokens for answer in answers if 2 < answer.ended - begin < seconds)

    service = await asyncio.gather(*[served(*team) for team in TEAMS])
    each = sum(service) / sum(weight for _, weight, _ in TEAMS)
    return [got / (weight * each) for got, (_, weight, _) in zip(service, TEAMS, strict=True)]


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


def choice_microseconds(redis_url: str, waiting: int, accounts: int, teams: int = 0) -> float:
    """Redis's own time for the step that ends one job and chooses the next."""
    queue = Scheduler(redis_url, a=SLOTS)
    for number in range(waiting + SLOTS):
        queue.submit(f"user{number % accounts}", team=f"team{number % teams}" if teams else "")
    running, times = queue.start(), []
    for _ in range(500):
        lease, job, _ = running.pop(0)
        queue.redis.config_resetstat()
        queue.finish(lease)
        times.append(queue.redis.info("commandstats")["cmdstat_fcall"]["usec"])
        queue.submit(job.account, team=job.team)
        running += queue.start()
    queue.redis.flushall()
    return statistics.median(times)


def of_accounts(engine: System, gateway: System) -> None:
    direct, fair = (asyncio.run(flood(system)) for system in (engine, gateway))
    print(f"p95 wait in a flood: {direct:.2f} s direct, {fair:.3f} s here, {direct / fair:.0f}x")
    for name, system in (("direct", engine), ("here", gateway)):
        got = ", ".join(f"{share:.0%}" for share in asyncio.run(shares(system)))
        print(f"service over entitlement, {name}: {got} (target 90% to 110%)")
    print(f"median error of the estimated wait: {asyncio.run(estimate_error(gateway)):.0%} (target 25%)")


def of_choosing() -> None:
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as redis:
        for label, short, long, teams in (
            ("10 accounts", 10, 10, 0),
            ("an account each", 100, 10_000, 0),
            ("an account each, in 10 teams", 100, 10_000, 10),
        ):
            few = choice_microseconds(redis.url, 100, short, teams)
            many = choice_microseconds(redis.url, 10_000, long, teams)
            print(f"choosing the next job, {label}: {few:.0f} us with 100 waiting, {many:.0f} us with 10,000")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["accounts", "teams", "choosing"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    wanted = parser.parse_args().parts
    tiers = {f"weight{weight}": TIER | {"weight": weight} for weight, _, _ in USERS}
    with simulated_engine() as engine, ours(engine.url, SLOTS, tiers=tiers) as gateway:
        set_engine(engine, slots=SLOTS, pace=PACE)
        if "accounts" in wanted:
            of_accounts(engine, gateway)
        if "teams" in wanted:
            got = " and ".join(f"{share:.1%}" for share in asyncio.run(team_shares(gateway)))
            print(f"service over entitlement, teams of 50 and 2: {got} (target 95% to 105%)")
    if "choosing" in wanted:
        of_choosing()


if __name__ == "__main__":
    main()
