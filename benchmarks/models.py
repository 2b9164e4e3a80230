"""The rate of jobs with 200 models on one backend, and with one, while 1,000 streams wait."""

import asyncio
import itertools
import statistics

from benchmarks.crowd import raise_file_limit
from benchmarks.load import Answer, Client, keep_asking, with_spread
from benchmarks.systems import System, ours, set_engine, simulated_engine

SLOTS = 8
WAITING = 1000
ACCOUNTS = 50
SECONDS = 4
REPEATS = 3


def jobs_a_second(system: System, models: list[str]) -> float:
    """The rate in the middle half of the run, when the queue is full."""
    names = itertools.cycle(models)

    async def ask(client: Client) -> Answer:
        return await client.chat(2, stream=True, model=next(names))

    keys = system.keys(ACCOUNTS) * ((WAITING + SLOTS) // ACCOUNTS)
    ends = sorted(answer.ended for answer in asyncio.run(keep_asking(system.url, keys, SECONDS, ask, 1)))
    first, last = len(ends) // 4, 3 * len(ends) // 4
    return (last - first) / (ends[last] - ends[first])


def main() -> None:
    raise_file_limit()
    with simulated_engine() as engine:
        set_engine(engine, slots=SLOTS, pace=0.01)
        backend = {"url": engine.url, "kind": "openai", "slots": SLOTS, "context": 8192}
        many = {f"model{number}": {"backends": [backend]} for number in range(199)}
        with ours(engine.url, SLOTS) as one, ours(engine.url, SLOTS, models=many) as all_of_them:
            pairs = [
                (jobs_a_second(one, ["chat"]), jobs_a_second(all_of_them, ["chat", *many]))
                for _ in range(REPEATS)
            ]
    alone, together = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    print(f"jobs a second: {alone:.0f} with one model, {together:.0f} with 200")
    print(f"% of the rate with one: {with_spread([100 * b / a for a, b in pairs])} (target 90)")


if __name__ == "__main__":
    main()
