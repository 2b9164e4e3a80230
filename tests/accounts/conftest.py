import pytest

from llm_server.accounts.callers import Callers
from llm_server.accounts.keys import Accounts
from llm_server.accounts.reservation import reservation
from llm_server.config import ServerConfig, parse_config
from llm_server.store.connection import connect
from tests.support.clock import Clock
from tests.support.scheduler import Scheduler


class Limited:
    """Accounts, their limits and the queue, driven step by step under a clock that the test moves."""

    def __init__(self, queue, clock, tiers):
        self.queue, self.clock = queue, clock
        self.config = parse_config({"tiers": tiers})
        self.accounts, self.callers = Accounts(queue.store), Callers(queue.store, self.config)

    def look(self, secret):
        return self.callers.by_key(secret, count=False)

    def submit(self, caller, prompt, max_tokens):
        """Returns the job, or raises the refusal."""
        tier = caller.tier
        limits = {"per_minute": tier.tokens_per_minute or 0, "per_day": tier.tokens_per_day or 0}
        tokens = reservation(prompt, 1, max_tokens, stated=True, **limits)
        self.queue.submit(
            caller.account.name,
            needed=tokens.needed,
            reserved=tokens.reserved,
            key=caller.key.id,
            prompt=prompt,
            output=max_tokens,
            weight=tier.weight,
            **limits,
        )
        return self.queue.last

    def start(self, secret, prompt, max_tokens):
        self.submit(self.look(secret), prompt, max_tokens)
        ((lease, _, _),) = self.queue.start()
        return lease

    def use(self, secret, tokens):
        self.queue.finish(self.start(secret, tokens - 1, 1))


@pytest.fixture
def limited(redis_url, monkeypatch):
    stores = [connect(ServerConfig(redis_url=redis_url))]
    clock = Clock(monkeypatch, stores[0].redis)

    def make(slots=4, **tiers):
        queue = Scheduler(redis_url, a=slots)
        stores.append(queue.store)
        return Limited(queue, clock, tiers)

    yield make
    for store in stores:
        store.close()
