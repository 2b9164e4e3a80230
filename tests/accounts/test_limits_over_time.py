"""Limits across tier changes and refunds."""

import pytest

from llm_server.errors import GatewayError
from tests.support.clock import DAY_MS


def refusal(action, *args):
    with pytest.raises(GatewayError) as raised:
        action(*args)
    return raised.value


@pytest.mark.parametrize(("rest", "passed"), [(75, 3), (0, 0)])
def test_lower_limit_on_requests_applies_from_now(limited, rest, passed):
    world = limited(fast={"requests_per_minute": 600}, slow={"requests_per_minute": 3})
    key, _ = world.accounts.create("ann", tier="fast")
    for _ in range(100):
        world.callers.by_key(key, count=True).check_limit()
    world.clock.advance(rest)
    world.accounts.update("ann", tier="slow")
    callers = [world.callers.by_key(key, count=True) for _ in range(4)]
    assert sum(not caller.over_limit for caller in callers) == passed
    assert refusal(callers[-1].check_limit).retry_after == 20
    world.clock.advance(20)
    assert [world.callers.by_key(key, count=True).over_limit for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("rest", "debt"), [(75, 0), (0, 1000)])
def test_lower_limit_on_tokens_applies_from_now(limited, rest, debt):
    world = limited(fast={"tokens_per_minute": 60_000}, slow={"tokens_per_minute": 1000})
    key, _ = world.accounts.create("ann", tier="fast")
    world.use(key, 30_000)
    world.clock.advance(rest)
    world.accounts.update("ann", tier="slow")
    assert world.look(key).token_debt == debt


def test_reply_that_began_under_a_higher_limit_does_not_lock_the_account_out(limited):
    world = limited(fast={"tokens_per_minute": 60_000}, slow={"tokens_per_minute": 1000})
    key, _ = world.accounts.create("ann", tier="fast")
    lease = world.start(key, 10, 30_000)
    world.accounts.update("ann", tier="slow")
    world.look(key)
    world.queue.finish(lease)
    assert world.look(key).token_debt == 1000


def test_tokens_used_with_no_limit_count_against_a_daily_limit_set_later(limited):
    world = limited(daily={"tokens_per_day": 1000})
    key, _ = world.accounts.create("ann")
    world.use(key, 3000)
    world.accounts.update("ann", tier="daily")
    error = refusal(world.use, key, 10)
    assert ("tokens_per_day" in error.message, error.retry_after) == (True, DAY_MS / 1000)
    world.clock.advance(error.retry_after)
    world.use(key, 10)


def test_reservation_that_has_drained_returns_nothing(limited):
    world = limited(default={"tokens_per_minute": 6000})
    key, _ = world.accounts.create("ann")
    long = world.start(key, 10, 990)
    world.clock.advance(10)
    world.use(key, 3000)
    world.queue.finish(long, completion=5)
    assert world.look(key).token_debt == 3000


def test_reservations_that_have_partly_drained_return_what_is_left_of_them(limited):
    world = limited(default={"tokens_per_minute": 6000})
    key, _ = world.accounts.create("ann")
    first, second = (world.start(key, 10, 990) for _ in range(2))
    world.clock.advance(10)  # half of each
    world.use(key, 3000)
    for lease, debt in ((first, 3500), (second, 3000)):
        world.queue.finish(lease, completion=5)
        assert world.look(key).token_debt == pytest.approx(debt, abs=1)


def test_prompt_is_too_large_only_if_it_alone_passes_a_limit(limited):
    world = limited(default={"tokens_per_minute": 1000, "tokens_per_day": 1500})
    key, _ = world.accounts.create("ann")
    world.queue.finish(world.start(key, 999, 32_000), completion=1)
    error = refusal(world.start, key, 1001, 1)  # the daily limit has no room either, but that would pass
    assert (error.code, "tokens_per_minute is 1000" in error.message) == ("request_too_large", True)


def test_use_that_the_release_stored_still_counts(limited):
    world = limited(default={"requests_per_minute": 6, "tokens_per_minute": 600, "tokens_per_day": 9000})
    key, _ = world.accounts.create("ann")
    now = world.clock.now
    stored = {"requests": 5.5, "requests_at": now, "tokens": 900, "tokens_at": now}
    stored |= {"day": now // DAY_MS, "used": 4000, "expires": now + DAY_MS + 60_000}
    world.queue.redis.hset(world.queue.names.limits + "ann", mapping=stored)
    world.clock.advance(10)
    caller = world.look(key)
    assert (caller.request_debt, caller.token_debt) == (4.5, 800)
    world.clock.advance(70)
    world.queue.finish(world.start(key, 10, 200), completion=40)
    assert world.look(key).token_debt == 150
    assert int(world.queue.redis.hget(world.queue.names.limits + "ann", "used")) == 4050


def test_account_is_without_keys_once_the_last_is_revoked_or_expired(limited):
    world = limited()
    revoked, _ = world.accounts.create("ann")
    world.accounts.create("ann", expires=world.clock.now // 1000 + 60)
    world.accounts.create("bob")
    world.accounts.revoke(revoked)
    assert world.accounts.without_keys(["ann", "bob", "nobody"]) == {"nobody"}
    world.clock.advance(60)
    assert world.accounts.without_keys(["ann", "bob"]) == {"ann"}
