"""Holds the limits and the fairness counters to a simple model, through random sequences of events."""

import random
from collections import Counter

import pytest

from llm_server.errors import GatewayError
from llm_server.scheduler.cancellation import cancel_job
from llm_server.scheduler.failures import CANCELLED, Failure
from tests.support.clock import DAY_MS

TIERS = {
    "default": {},
    "small": {"requests_per_minute": 3, "tokens_per_minute": 1000, "weight": 0.5},
    "large": {"requests_per_minute": 60, "tokens_per_minute": 6000, "weight": 3},
    "daily": {"tokens_per_minute": 3000, "tokens_per_day": 6000},
}
BROKEN = Failure(502, "engine_error", "It broke.")
EDGE = 1e-3  # within this much of a limit, rounding may decide either way


class Bucket:
    """A debt as a list of who owes what. Time drains every part in proportion."""

    def __init__(self):
        self.parts, self.rate = Counter(), 0

    @property
    def debt(self):
        return sum(self.parts.values())

    def lower_to(self, debt):
        factor = debt / self.debt if debt > 0 else 0
        self.parts = Counter({owner: part * factor for owner, part in self.parts.items()})

    def wait(self, seconds):
        self.lower_to(self.debt - self.rate * seconds / 60)

    def under(self, limit):
        if limit and self.rate and self.rate != limit:
            self.rate = limit
            self.lower_to(min(self.debt, limit))
        return self.debt if limit else 0

    def add(self, owner, amount, limit):
        if limit:
            self.rate = self.rate or limit
            self.parts[owner] += amount

    def settle(self, job, tokens):
        if not job.per_minute:
            return
        room = max(0, self.rate - self.debt) if self.rate not in (0, job.per_minute) else tokens
        change = min(max(tokens - job.reserved, -self.parts[job.id]), room)
        self.add("ended", self.parts.pop(job.id, 0) + change, job.per_minute)


class Account:
    def __init__(self, name):
        self.name, self.keys = name, []
        self.requests, self.tokens = Bucket(), Bucket()
        self.today = {}  # job -> what it reserved today or, once it has ended today, what it used
        self.settled = 0  # its fairness counter, without what is charged in advance


class Simulation:
    """Each event is done to Redis and to the model, and `check` compares the two."""

    def __init__(self, world, seed):
        self.world, self.queue, self.draw = world, world.queue, random.Random(seed)
        self.redis, self.names = world.queue.redis, world.queue.names
        self.accounts = {name: Account(name) for name in ("ann", "bob", "cy")}
        self.jobs, self.running = {}, {}  # the jobs that have not ended, and the leases of those that run
        self.seen = Counter()
        for account in self.accounts.values():
            account.keys = [world.accounts.create(account.name, tier="large") for _ in range(2)]

    def request(self):
        account = self.pick(self.accounts)
        caller = self.world.callers.by_key(self.draw.choice(account.keys)[0], count=True)
        tier = caller.tier
        limit, per_minute = tier.requests_per_minute, tier.tokens_per_minute
        excess = account.requests.under(limit) + 1 - limit if limit else -1
        assert caller.over_limit == (excess > 0) or abs(excess) < EDGE
        debt = account.tokens.under(per_minute)
        assert debt - EDGE <= caller.token_debt <= debt + 1 + EDGE
        if caller.over_limit:
            assert caller.next_request_seconds <= 60 / limit + EDGE
            self.seen["requests_per_minute"] += 1
            return
        account.requests.add("all", 1, limit)

        prompt, max_tokens = self.draw.choice([5, 200, 700]), self.draw.choice([10, 400, 32_000])
        needed = prompt + min(max_tokens, 256, (per_minute or 0) // 4)
        over_day = tier.tokens_per_day and sum(account.today.values()) + needed > tier.tokens_per_day
        excess = debt + needed - per_minute if per_minute else -1
        try:
            job = self.world.submit(caller, prompt, max_tokens)
        except GatewayError as error:
            limit_name = "tokens_per_day" if over_day else "tokens_per_minute"
            assert (error.code, limit_name in error.message) == ("rate_limit_exceeded", True)
            assert over_day or excess > -EDGE
            assert over_day or error.retry_after == pytest.approx(excess * 60 / per_minute, abs=0.002)
            self.seen[limit_name] += 1
            return
        assert not over_day and excess < EDGE
        account.tokens.add(job.id, job.reserved, per_minute)
        account.today[job.id], self.jobs[job.id] = job.reserved, job
        # An arrival may lift its account, but never past the account that has been served most.
        lifted = self.settled(account)
        assert account.settled - EDGE <= lifted <= max(a.settled for a in self.accounts.values()) + 2 * EDGE
        account.settled = lifted

    def finish(self):
        if self.running:
            job = self.jobs[self.pick(self.running).job]
            written = self.draw.randint(1, min(job.output, self.draw.choice([50, 3000])))
            self.stop(job, prompt=job.prompt, completion=written)

    def fail(self):
        if self.running:
            self.stop(self.jobs[self.pick(self.running).job], prompt=0, completion=0, failure=BROKEN)

    def cancel(self):
        if self.jobs:
            job = self.pick(self.jobs)
            assert cancel_job(self.queue.store, job.id) == 1
            self.cancelled([job])

    def revoke(self):
        account = self.pick(self.accounts)
        secret, key = account.keys.pop(0)
        self.world.accounts.revoke(secret)
        self.cancelled([job for job in self.jobs.values() if job.key == key.id])
        with pytest.raises(GatewayError, match="revoked"):
            self.world.callers.by_key(secret, count=True)
        account.keys.append(self.world.accounts.create(account.name))

    def change_tier(self):
        self.world.accounts.update(self.pick(self.accounts).name, tier=self.draw.choice(list(TIERS)))

    def wait(self):
        clock = self.world.clock
        until_midnight = (DAY_MS - clock.now % DAY_MS) / 1000
        seconds = self.draw.choices([0.05, 2, 15, 75, until_midnight], [4, 8, 4, 1, 0.3])[0]
        clock.advance(seconds)
        for account in self.accounts.values():
            account.requests.wait(seconds)
            account.tokens.wait(seconds)
            if seconds >= until_midnight:
                account.today.clear()
            key = self.names.limits + account.name
            if 0 < self.redis.pexpiretime(key) <= clock.now:  # Redis would forget it now
                assert (account.requests.debt, account.tokens.debt, account.today) == (0, 0, {})
                self.redis.delete(key)
                account.requests, account.tokens = Bucket(), Bucket()

    def cancelled(self, jobs):
        """A waiting job ends at once, and a running one when its worker has stopped it."""
        for job in sorted(jobs, key=lambda job: job.id in self.running):
            if job.id in self.running:
                self.stop(job, prompt=job.prompt, completion=1, failure=CANCELLED)
            else:
                self.ended(job, 0)

    def stop(self, job, **outcome):
        self.queue.finish(self.running.pop(job.id), **outcome)
        cost = max(1, outcome["prompt"] + 2 * outcome["completion"])
        self.accounts[job.account].settled += cost / job.weight
        self.ended(job, outcome["prompt"] + outcome["completion"])

    def ended(self, job, tokens):
        account = self.accounts[self.jobs.pop(job.id).account]
        self.seen["drained" if account.tokens.parts[job.id] < job.reserved - tokens else "whole"] += 1
        account.tokens.settle(job, tokens)
        account.today[job.id] = tokens

    def check(self):
        self.running |= {lease.job: lease for lease, _, _ in self.queue.start()}
        assert len(self.running) == min(len(self.jobs), self.queue.slots["a"])
        now = self.world.clock.now
        for account in self.accounts.values():
            stored = self.numbers(self.names.limits + account.name)
            for kind, bucket in (("requests", account.requests), ("tokens", account.tokens)):
                drained = (now - stored[f"{kind}_at"]) * stored[f"{kind}_rate"] / 60_000
                assert max(0, stored[kind] - drained) == pytest.approx(bucket.debt, abs=EDGE)
            assert stored["used"] * (stored["day"] == now // DAY_MS) == sum(account.today.values())
            load = self.numbers(self.names.account_load + account.name)
            own = [id for id, job in self.jobs.items() if job.account == account.name]
            running = sum(id in self.running for id in own)
            assert (load["jobs"], load["running"], load["waiting"]) == (len(own), running, len(own) - running)
            assert self.settled(account) == pytest.approx(account.settled, abs=EDGE)

    def settled(self, account):
        load = self.numbers(self.names.account_load + account.name)
        return load["counter|m|0"] - load["advance|m|0"]

    def numbers(self, key):
        return Counter({field.decode(): float(value) for field, value in self.redis.hgetall(key).items()})

    def pick(self, among):
        return self.draw.choice(list(among.values()))


EVENTS = {"request": 16, "wait": 5, "finish": 6, "fail": 1, "cancel": 2, "revoke": 0.5, "change_tier": 2}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_limits_and_counters_follow_the_model(limited, seed):
    run = Simulation(limited(slots=3, **TIERS), seed)
    for event in run.draw.choices(list(EVENTS), list(EVENTS.values()), k=500):
        getattr(run, event)()
        run.check()
    while run.jobs:
        run.finish()
        run.check()
    assert run.queue.leftovers() == []
    assert run.seen["drained"] and run.seen["whole"] and run.seen["tokens_per_minute"]
