from contextlib import ExitStack

import pytest

from llm_server.admin.problems import LONG_QUEUE, LONG_WAIT_SECONDS, REFUSALS, _long_wait
from llm_server.scheduler.activity import Activity, JobView, Load
from tests.support.parts import wait_until
from tests.support.scripted_http import Refused


def test_account_that_is_being_refused_is_named_with_the_cause(start_gateway, operator_of):
    gateway = start_gateway(tiers={"one": {"requests_per_minute": 1}})
    admin, key = operator_of(gateway), gateway.new_key("ada", tier="one")
    for _ in range(REFUSALS):
        gateway.chat(key=key)
        gateway.chat(key="sk-wrong")
    assert admin.get("stats")["problems"] == []
    assert gateway.chat(key=key).status_code == 429
    (problem,) = wait_until(lambda: admin.get("stats")["problems"])
    assert problem.startswith(f"ada is being refused, at least {REFUSALS} ")
    assert "requests_per_minute is 1" in problem


def test_failing_engine_is_listed_with_its_own_words(start_gateway, operator_of):
    def out_of_memory(request):
        raise Refused(500, "CUDA error: out of memory")

    gateway = start_gateway({"reply": out_of_memory}, {"pace": 0.01})
    admin = operator_of(gateway)
    problems = wait_until(lambda: gateway.chat().ok and admin.get("stats")["problems"])
    assert problems == [f"{gateway.engine.url} is failing: answered 500: CUDA error: out of memory."]


def test_flood_is_named_and_an_onlooker_sees_no_address(start_gateway, operator_of):
    gateway = start_gateway(
        {"slots": 1}, tiers={"open": {"max_waiting": 100}}, auth={"anonymous_tier": "open"}
    )
    admin, onlooker = operator_of(gateway), operator_of(gateway, "read-only")
    gateway.engine.hold()
    gateway.key = "none"
    with ExitStack() as clients:
        for _ in range(LONG_QUEUE + 1):
            clients.enter_context(gateway.raw_chat())
        wait_until(lambda: gateway.waiting() == LONG_QUEUE)
        (shown,), (hidden,) = (each.get("stats")["problems"] for each in (admin, onlooker))
        assert [each.get("queue", search="127.0")["count"] for each in (admin, onlooker)] == [LONG_QUEUE, 0]
    assert f"(anonymous) 127.0.0.1 has the most: {LONG_QUEUE} waiting" in shown
    assert "(anonymous) has the most" in hidden and "127.0.0.1" not in hidden


@pytest.mark.parametrize(
    ("seconds", "kind", "listed"),
    [(LONG_WAIT_SECONDS, "", True), (2, "", False), (900, "batch", False), (900, "paused", False)],
)
def test_one_long_wait_is_a_problem_unless_it_is_a_batchs_or_is_over(seconds, kind, listed):
    job = JobView(
        "job", "req", "ada", "key", "chat", kind == "batch", 10, 1, seconds, kind == "paused", 0, 0, 1
    )
    found = _long_wait(Activity(1, 0, [], [job], [Load("ada", 0, 1)]))
    assert [f"ada has waited {seconds} s for chat" in each.text for each in found] == [True] * listed
