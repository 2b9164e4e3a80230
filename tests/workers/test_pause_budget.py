import pytest

from workers.pause_budget import PauseBudget


@pytest.mark.parametrize("seconds", [0.2, 0.5, 3])
def test_resumes_that_are_always_wanted_stall_the_engine_for_about_three_percent(seconds):
    budget, now, stalled = PauseBudget(), 0, 0
    while now < 3600:
        if budget.allows(seconds, now, for_newcomer=True):
            budget.record_resume(now, now + seconds, 1000)
            stalled += seconds
        now += seconds
    assert 0.025 < stalled / now < 0.04


def test_a_newcomer_may_run_up_a_debt_and_a_cheap_resume_is_never_held_back():
    budget = PauseBudget()
    for _ in range(4):  # at once, which stalls the engine once
        budget.record_resume(100, 100.4, 4000)
    assert budget.allows(0.4, 101, for_newcomer=True)
    assert not budget.allows(0.4, 101, for_newcomer=False)
    budget.record_resume(102, 104, 4000)
    assert not budget.allows(0.4, 105, for_newcomer=True)
    assert budget.allows(0.03, 105, for_newcomer=False)


def test_the_last_resume_tells_what_a_longer_one_will_take():
    budget = PauseBudget()
    assert budget.expected_seconds(10, has_prefix_cache=False) == float("inf")
    assert budget.expected_seconds(10, has_prefix_cache=True) == 0
    budget.record_resume(0, 0.04, 1000)
    expected = [budget.expected_seconds(tokens, has_prefix_cache=True) for tokens in (10, 3000)]
    assert expected == pytest.approx([0.04, 0.12])
