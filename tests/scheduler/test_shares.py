"""Teams, their accounts and those accounts' end users each divide what is above them."""

import random
from collections import Counter

import pytest


def served_by(queue, count, field):
    return Counter(getattr(job, field) for job in queue.serve(count))


def test_end_users_take_turns_within_their_account(scheduler):
    queue = scheduler()
    for _ in range(20):
        queue.submit("shared", user="flood")
    queue.serve(3)
    assert queue.submit("shared", user="light").ahead <= 1
    assert "light" in served_by(queue, 3, "user")


def test_requests_that_name_no_user_are_one_more_user(scheduler):
    queue = scheduler()
    for user in [""] * 12 + ["named"] * 12:
        queue.submit("shared", user=user)
    assert 5 <= served_by(queue, 12, "user")["named"] <= 7


def test_inventing_users_buys_nothing_and_leaves_nothing(scheduler):
    queue = scheduler()
    for number in range(20):
        queue.submit("inventor", user=f"u{number}")
        queue.submit("honest")
    assert 9 <= served_by(queue, 20, "account")["honest"] <= 11
    queue.lose_web()
    for lease, _, _ in queue.start():
        queue.finish(lease)
    kept = {key.decode() for key in queue.redis.keys(queue.names.account_load + "*")}
    assert kept == {queue.names.account_load + name for name in ("inventor", "honest")}


def test_account_without_a_team_stands_beside_the_teams(scheduler):
    queue = scheduler()
    for number in range(20):
        queue.submit(f"member{number}", team="lab")
        queue.submit("lab")  # the same name, but no member
    assert 9 <= served_by(queue, 20, "team")["lab"] <= 11


def test_estimate_counts_the_turns_at_each_level(scheduler):
    queue = scheduler()
    for _ in range(3):
        queue.submit("other")
        queue.serve()  # so that a typical job is known
    for number in range(30):
        queue.submit("other")
        queue.submit(f"member{number % 3}", team="lab")
    for _ in range(4):
        estimate = queue.submit("late", team="lab").ahead
    last = queue.last.id
    assert [job.id for job in queue.serve()].index(last) == pytest.approx(estimate, abs=6)


def test_account_that_changes_its_team_brings_no_debt_along(scheduler):
    queue = scheduler()
    queue.submit("mover", prompt=10**6)
    queue.serve()
    for _ in range(10):
        queue.submit("member", team="lab")
    queue.submit("mover", team="lab")
    assert "mover" in served_by(queue, 3, "account")


def test_member_at_max_running_does_not_hold_up_its_team(scheduler):
    queue = scheduler(a=3)
    for _ in range(3):
        queue.submit("capped", team="lab", max_running=1)
    queue.submit("other", team="lab")
    assert [job.account for _, job, _ in queue.start()] == ["capped", "other"]


@pytest.mark.parametrize(
    "who", [{"account": "shared", "user": "light"}, {"account": "colleague"}], ids=["user", "account"]
)
def test_long_replies_yield_to_a_sibling(scheduler, who):
    queue = scheduler(a=2)
    for _ in range(2):
        queue.submit("shared", user="heavy", team="lab")
    running = [lease for lease, _, _ in queue.start()]
    queue.submit("shared", user="heavy", team="lab")
    assert queue.offer(running) == []
    queue.submit(team="lab", **who)
    (yielding,) = queue.offer(running)
    queue.pause(yielding)
    assert [job.id for _, job, _ in queue.start()] == [queue.last.id]


def test_a_team_with_its_share_takes_no_slot_from_another_for_a_new_member(scheduler):
    queue = scheduler(a=2)
    queue.submit("first", team="big")
    queue.submit("alone", team="small")
    (_, _, _), (small, _, _) = queue.start()
    queue.submit("second", team="big")
    assert queue.offer([small], written=5000) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_each_level_gets_tokens_in_proportion_to_its_weights(scheduler, seed):
    draw, queue = random.Random(seed), scheduler(a=2, b=1)
    teams = {"big": draw.choice([1, 3]), "small": draw.choice([1, 2])}
    people = [("big", f"b{n}", 1, "") for n in range(6)]
    people += [("small", "boss", 2, "x"), ("small", "boss", 2, "y"), ("small", "aide", 1, "")]

    def send(team, account, weight, user):
        sizes = {"prompt": draw.randint(1, 40), "output": 100 if user == "x" else 40}
        queue.submit(account, team=team, team_weight=teams[team], weight=weight, user=user, **sizes)

    for person in people * 5:
        send(*person)
    service, running = Counter(), []
    for _ in range(900):
        running += queue.start()
        lease, job, _ = running.pop(draw.randrange(len(running)))
        written = draw.randint(1, job.output)
        queue.finish(lease, completion=written)
        cost = job.prompt + 2 * written
        service.update({job.team: cost / job.team_weight, job.account: cost / job.weight, job.user: cost})
        send(job.team, job.account, job.weight, job.user)
    for siblings in (teams, ["boss", "aide"], ["x", "y"], [f"b{n}" for n in range(6)]):
        got = [service[name] for name in siblings]
        assert max(got) < 1.15 * min(got), service
    for lease, _, _ in running:
        queue.finish(lease)
    queue.serve()
    queue.lose_web()
    assert queue.leftovers() == []
