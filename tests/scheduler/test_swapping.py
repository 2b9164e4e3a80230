"""Which models are loaded, and when. Every step also checks the rules in tests/support/devices.py."""

import random

import pytest

from llm_server.errors import GatewayError
from llm_server.scheduler import devices
from llm_server.scheduler.job import BATCH_PRIORITY
from tests.support.devices import SLOTS, STEP, Lab, Model

pytestmark = pytest.mark.slow


@pytest.fixture
def lab_of(redis_url, monkeypatch):
    made = []

    def make(memory=None, **models):
        made.append(Lab(redis_url, monkeypatch, models or {name: Model() for name in "abc"}, memory))
        return made[-1]

    yield make
    for each in made:
        each.store.close()


def flooded(lab, **options):
    lab.flood("flooder", "a", **options)
    lab.run_until(lambda: lab.loaded() == ["a"])
    return lab


# Five failures that users of other gateways report.


def test_new_requests_do_not_revive_a_model_that_is_to_leave(lab_of):
    lab = flooded(lab_of(), seconds=3, pausable=False)
    cold = lab.ask("other", "b")
    lab.run_until(lambda: lab.phases("a") == ["closing"])
    closed_at = lab.now
    while cold.began is None:
        lab.ask(f"newcomer {lab.now}", "a")
        lab.step()
    assert not [each for each in lab.asked.values() if each.model == "a" and (each.began or 0) > closed_at]


def test_a_model_is_not_evicted_while_it_loads_or_is_busy(lab_of):
    lab = lab_of(a=Model(load_seconds=5), b=Model())
    long = lab.ask("first", "a", seconds=60, pausable=False)
    lab.run(1)
    cold = lab.ask("second", "b")
    lab.run_until(lambda: cold.ended)
    assert long.places == ["gpu0"] and long.ended <= cold.began
    assert [engine.model for engine in lab.loads] == ["a", "b"]


def test_a_model_is_not_evicted_before_its_first_request(lab_of):
    lab = lab_of()
    first = lab.ask("first", "a")
    lab.run_until(lambda: lab.phases("a") == ["loading"])
    urgent = [lab.ask("urgent", model, priority=100) for model in "bc"]
    lab.run_until(lambda: all(each.ended for each in (first, *urgent)))
    assert first.began < min(each.began for each in urgent)
    assert [engine.served for engine in lab.loads] == [1, 1, 1]


def test_no_request_waits_for_ever_behind_small_models_that_take_each_others_room(lab_of):
    lab = lab_of(a=Model(5), b=Model(5), c=Model(5), large=Model(10))
    for name in "abc":
        lab.flood(f"flooder of {name}", name)
    lab.run(8)
    large = lab.ask("other", "large")
    lab.run_until(lambda: large.ended, 20)


def test_a_lone_request_earns_a_load_against_many_accounts(lab_of):
    lab = flooded(lab_of())
    for number in range(8):
        lab.flood(f"flooder {number}", "a", at_once=2)
    lab.run(5)
    lone = lab.ask("other", "b")
    lab.run_until(lambda: lone.ended)
    assert lone.wait <= 12


def test_a_flood_keeps_most_of_the_device_and_holds_nobody_up_for_long(lab_of):
    lab = flooded(lab_of())
    others = []
    for number, gap in enumerate([3, 16, 2, 18, 8, 13]):
        others.append(lab.ask(f"other {number % 3}", "bc"[number % 2]))
        lab.run(gap)
    lab.run_until(lambda: all(each.ended for each in others))
    assert max(each.wait for each in others) <= 12
    assert lab.loading_seconds < 0.2 * lab.now
    assert sum(each.ran for each in lab.asked.values() if each.model == "a") > 0.5 * 2 * lab.now


def test_one_account_cannot_make_a_device_thrash(lab_of):
    lab = lab_of(**{name: Model() for name in "abcde"})
    lab.flood("steady", "a", at_once=4)
    for model in "bcde":
        lab.flood("hopper", model, at_once=1)
    lab.run(60)
    steady = [each for each in lab.asked.values() if each.account == "steady" and each.ended]
    assert lab.loading_seconds < 0.2 * lab.now
    assert max(each.wait for each in steady) <= 15  # one turn of the other account, and not one of each model
    assert sum(each.ran for each in steady) > 0.3 * SLOTS * lab.now
    assert [engine.model for engine in lab.loads].count("a") >= 0.4 * len(lab.loads)


def test_a_trickle_does_not_hold_a_device_cheaply(lab_of, monkeypatch):
    monkeypatch.setattr("tests.support.devices.SLOTS", 8)
    lab = flooded(lab_of(), at_once=9, seconds=4)
    lab.flood("trickler", "b", at_once=1, seconds=2)
    lab.run(40)
    assert max(each.wait for each in lab.asked.values() if each.began) <= 15


def test_whoever_causes_a_load_is_charged_for_it_even_if_they_leave(lab_of):
    lab = lab_of()
    asked = lab.ask("leaver", "a")
    before = float(lab.redis.hget(lab.names.account_load + "leaver", "counter|m|0"))
    lab.step()
    lab.leave(asked.request)
    assert float(lab.redis.hget(lab.names.account_load + "leaver", "counter|m|0")) > before + 100


def test_a_model_stays_if_those_who_wanted_its_room_have_left(lab_of):
    lab = flooded(lab_of(), seconds=20, pausable=False)
    cold = lab.ask("other", "b")
    lab.run_until(lambda: lab.phases("a") == ["closing"])
    lab.leave(cold.request)
    lab.run(1)
    assert lab.phases("a") == ["loaded"] and len(lab.loads) == 1


def test_a_long_reply_is_paused_for_a_swap_and_goes_on_afterwards(lab_of):
    lab = lab_of()
    long = lab.ask("first", "a", seconds=30)
    lab.run(3)
    cold = lab.ask("second", "b")
    lab.run_until(lambda: long.ended)
    assert cold.wait <= 12 and len(long.places) == 2
    assert lab.outcome(long).status == 200


def test_batch_work_gives_way_at_once_and_never_takes_a_busy_models_room(lab_of):
    lab = flooded(lab_of(), priority=BATCH_PRIORITY, batch="batch")
    cold = lab.ask("other", "b", seconds=20)
    lab.run_until(lambda: cold.ended)
    assert cold.wait < 2 and cold.places == ["gpu0"]


def test_the_estimate_of_a_cold_request_includes_the_measured_load(lab_of):
    lab = lab_of(a=Model(load_seconds=7), b=Model())
    for model in "ab":
        asked = lab.ask("someone", model)
        lab.run_until(lambda asked=asked: asked.ended)
    lab.run(2)
    again = lab.ask("someone", "a")
    lab.run_until(lambda: again.ended)
    assert again.estimate == pytest.approx(again.wait, abs=1) and again.estimate >= 7


def test_models_that_fit_together_stay_and_the_least_recently_used_leaves(lab_of):
    lab = lab_of(a=Model(5), b=Model(5), c=Model(5))
    for model in "abac":
        asked = lab.ask("someone", model)
        lab.run_until(lambda asked=asked: asked.ended)
        lab.run(2)
    assert lab.loaded() == ["a", "c"] and len(lab.loads) == 3


def test_only_what_fits_is_preloaded_and_an_idle_model_leaves_in_its_time(lab_of):
    preload = {"preload": True}
    lab = lab_of(
        a=Model(6, entry=preload | {"idle_ms": 5000}), b=Model(6, entry=preload), c=Model(4, entry=preload)
    )
    lab.run(4)
    assert lab.loaded() == ["a", "c"]
    lab.run(4)
    assert lab.loaded() == ["c"]


def test_a_model_in_demand_spreads_to_an_idle_device_and_gives_it_back(lab_of):
    both = ("gpu0", "gpu1")
    lab = lab_of({"gpu0": 10, "gpu1": 10}, a=Model(devices=both), b=Model(devices=both))
    light = lab.ask("someone", "a")
    lab.run_until(lambda: light.ended)
    lab.run(3)
    assert lab.loaded() == ["a"]
    lab.flood("flooder", "a")
    lab.run_until(lambda: lab.loaded() == ["a", "a"], 10)
    cold = lab.ask("other", "b")
    lab.run_until(lambda: cold.began, 7)
    assert lab.loaded() == ["a", "b"]


def test_a_failed_load_tells_its_waiters_frees_the_device_and_is_tried_again(lab_of):
    lab = lab_of(a=Model(fails=True), b=Model())
    failing, sound = lab.ask("first", "a"), lab.ask("second", "b")
    lab.run_until(lambda: sound.ended)
    assert lab.outcome(failing).message == "The model could not be loaded. Out of memory."
    with pytest.raises(GatewayError, match="No engine"):
        lab.ask("first", "a")
    lab.models["a"].fails = False
    lab.run(5)
    mended = lab.ask("first", "a")
    lab.run_until(lambda: mended.ended)


def test_a_model_that_hangs_again_holds_others_up_only_so_long(lab_of):
    lab = lab_of(a=Model(fails=True), b=Model())
    lab.ask("first", "a")
    lab.run_until(lambda: lab.phases("a") == ["failed"])
    lab.models["a"].load_seconds = 600
    lab.run_until(lambda: lab.phases("a") == ["loading"])
    lab.ask("first", "a")
    sound = lab.ask("second", "b")
    lab.run_until(lambda: sound.ended, 15)


def test_a_pinned_model_keeps_its_room_and_those_that_it_shuts_out_are_told(lab_of):
    lab = flooded(lab_of())
    waiting = lab.ask("other", "c")
    lab.floods.clear()
    assert lab.operate("b", "pin") is None
    lab.run_until(lambda: lab.loaded() == ["b"])
    assert "Pinned models leave no room" in lab.outcome(waiting).message
    assert lab.operate("c", "load") == "pinned"
    lab.operate("b", "unpin")
    lab.step()
    again = lab.ask("other", "c")
    lab.run_until(lambda: again.ended)


def test_a_pinned_model_that_cannot_load_leaves_the_others_alone(lab_of):
    lab = lab_of(a=Model(), b=Model(fails=True))
    lab.operate("b", "pin")
    lab.run_until(lambda: lab.phases("b") == ["failed"])
    lab.step()
    lab.flood("flood", "a")
    lab.run(12)
    assert [engine.model for engine in lab.loads] == ["b", "a"]
    assert {entry.status for entry in lab.ledger()} == {200}


def test_the_operator_can_load_a_mended_model_beside_a_busy_one(lab_of):
    lab = lab_of(a=Model(), b=Model(fails=True))
    lab.ask("first", "b")
    lab.run_until(lambda: lab.phases("b") == ["failed"])
    lab.flood("flood", "a")
    lab.run_until(lambda: lab.loaded() == ["a"])
    lab.models["b"].fails = False
    lab.operate("b", "load")
    lab.run_until(lambda: lab.loaded() == ["b"], 5)
    lab.run_until(lambda: lab.loaded() == ["a"], 5)


def test_a_first_load_that_hangs_and_that_nobody_waits_for_gives_its_room_up(lab_of):
    lab = lab_of(a=Model(load_seconds=600, entry={"preload": True}), b=Model())
    lab.run_until(lambda: lab.phases("a") == ["loading"])
    other = lab.ask("other", "b")
    lab.run_until(lambda: other.ended, 15)
    assert other.wait > 9


def test_waiter_that_runs_out_of_time_is_told_that_the_model_is_still_loading(lab_of):
    lab = lab_of(a=Model(load_seconds=600))
    hasty = lab.ask("first", "a", max_wait=2000)
    lab.run(4)
    assert "still loading after 2 s" in lab.outcome(hasty).message


def test_a_device_that_a_reload_makes_smaller_sheds_models(lab_of):
    lab = lab_of(**{name: Model(5, entry={"preload": True}) for name in "ab"})
    lab.run_until(lambda: lab.loaded() == ["a", "b"])
    entries = list(devices.read_residents(lab.store).values())
    devices.register(lab.store, "gpu0", {"gpu0": 6}, entries)
    lab.run(1)
    assert lab.loaded() == ["a"]


@pytest.mark.parametrize("seed", range(4))
def test_random_loads_keep_every_promise(lab_of, seed):
    """Everyone is served, no load is wasted, no device idles while somebody could run, and nothing leaks."""
    draw = random.Random(seed)
    places = [("gpu0",), ("gpu1",), ("gpu0", "gpu1")]
    models = {
        name: Model(draw.choice([3, 5, 8]), draw.choice([0.3, 1, 2]), draw.choice(places))
        for name in "abcdef"
    }
    lab = lab_of({"gpu0": 10, "gpu1": 8}, **models)
    has_faults, left, idle = seed % 2, set(), dict.fromkeys(lab.memory, 0)

    def waiting():
        return [each for each in lab.asked.values() if each.ended is None and each.id not in left]

    def step():
        lab.step()
        for device in lab.memory:
            is_wanted = any(not each.places and models[each.model].devices == (device,) for each in waiting())
            idle[device] = idle[device] + STEP if is_wanted and not lab.is_busy(device) else 0
            assert has_faults or idle[device] < 1, f"{device} idles at {lab.now}"

    for _ in range(200):
        if draw.random() < 0.3:
            account, model = draw.choice("uuuvwx"), draw.choice("aaabbcdef")
            options = {"priority": draw.choice([0, 0, 0, 1]), "max_running": 2 if account == "v" else 0}
            try:
                lab.ask(account, model, draw.choice([0.2, 0.5, 4]), draw.random() < 0.7, **options)
            except GatewayError:
                assert has_faults
        if has_faults and draw.random() < 0.02 and lab.engines:
            lab.crash(draw.choice(sorted(lab.engines)))
        if has_faults and draw.random() < 0.03:
            lab.operate(draw.choice("abcdef"), draw.choice(["load", "unload"]))
        if has_faults and draw.random() < 0.05 and (unstarted := [e for e in waiting() if not e.places]):
            lab.leave((leaver := draw.choice(unstarted)).request)
            left.add(leaver.id)
        step()
    while len(lab.ledger()) < len(lab.asked):
        assert lab.now < 200, waiting()
        for _ in range(10):
            step()
    assert lab.leftovers() == []
    if not has_faults:
        assert {entry.status for entry in lab.ledger()} == {200}
        alone = [engine for engine in lab.loads if len(models[engine.model].devices) == 1]
        assert all(engine.served for engine in alone)
