"""A team's budget, under a clock that the test moves."""

from datetime import UTC, datetime

import pytest

from llm_server.accounts.teams import Team, Teams
from llm_server.errors import GatewayError


def used(made, name="lab"):
    teams = Teams(made.queue.store)
    return teams.listings([teams.get(name)])[0]


def submit(made, account, tokens, budget, period):
    fields = {"team": "lab", "team_budget": budget, "team_period": period}
    made.queue.submit(account, prompt=tokens - 10, output=10, reserved=tokens, **fields)


def go_to(made, *moment):
    made.clock.advance(datetime(*moment, tzinfo=UTC).timestamp() - made.clock.now / 1000)


@pytest.mark.parametrize(("period", "renewal"), [("day", (2108, 2, 11)), ("month", (2108, 3, 1))])
def test_members_share_a_budget_until_its_period_ends(limited, period, renewal):
    made = limited()
    Teams(made.queue.store).add(Team("lab", period=period))
    go_to(made, 2108, 2, 10, 12)
    submit(made, "ann", 60, 0, period)  # before there was a budget
    with pytest.raises(GatewayError, match=f"budget of team 'lab' for a {period} is 100") as refusal:
        submit(made, "bob", 50, 100, period)
    ends = datetime(*renewal, tzinfo=UTC).timestamp()
    assert (refusal.value.status, refusal.value.retry_after) == (429, ends - made.clock.now / 1000)

    ((lease, _, _),) = made.queue.start()
    made.queue.finish(lease, prompt=45, completion=5)
    submit(made, "bob", 50, 100, period)
    made.queue.serve()
    assert (used(made).used, used(made).renews) == (100, ends)
    go_to(made, *renewal)
    submit(made, "bob", 100, 100, period)
    with pytest.raises(GatewayError, match="Request too large"):
        submit(made, "bob", 101, 100, period)


def test_request_that_outlasts_a_period_counts_in_the_next_and_refunds_nothing_there(limited):
    made = limited()
    Teams(made.queue.store).add(Team("lab"))
    go_to(made, 2107, 1, 31, 23, 59, 59)
    submit(made, "ann", 60, 100, "month")
    ((lease, _, _),) = made.queue.start()
    made.clock.advance(2)
    made.queue.finish(lease, prompt=20, completion=5)
    assert used(made).used == 25


def test_months_are_the_calendars(limited):
    made = limited()
    Teams(made.queue.store).add(Team("lab"))
    for year in (2107, 2108, 2200, 2400):
        for month in range(1, 13):
            following = datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC).timestamp()
            go_to(made, year, month, 1)
            assert used(made).renews == following
            made.clock.advance(following - 1 - made.clock.now / 1000)
            assert used(made).renews == following
