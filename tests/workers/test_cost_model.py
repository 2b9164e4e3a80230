from workers.cost_model import MEMORY_MS, CostModel


def engine(now=0, **ms_per_token):
    return CostModel({name: [(0, ms), (0, 5 * ms)] for name, ms in ms_per_token.items()}, now)


def test_unmeasured_engine_is_tried():
    assert engine().worth_restoring(100_000, 50)
    assert engine(read=0.01).worth_saving(100_000, 50, 1 / 4)


def test_nothing_is_saved_or_restored_where_reading_is_quicker():
    costs = engine(read=0.1, save=0.2, restore=0.2)
    assert not costs.worth_restoring(8000, 8000)
    assert not costs.worth_keeping(8000, exact=True)


def test_large_snapshot_is_not_restored_for_a_small_gain():
    costs = engine(read=1, restore=0.1)
    assert costs.worth_restoring(20_000, 3000)
    assert not costs.worth_restoring(20_000, 1000)


def test_conversation_is_saved_once_enough_of_it_is_new():
    costs = engine(read=2, save=0.1, restore=0.05)
    assert not costs.worth_saving(10_000, 1900, 1 / 4)
    assert costs.worth_saving(10_000, 2100, 1 / 4)
    assert not costs.worth_saving(10_000, 2100, 1 / 10)


def test_useless_restores_stop_their_own_kind_only():
    costs = engine()
    for helped in (False, False, True, False, False):
        costs.record_outcome(False, helped=helped)
    assert costs.helps(exact=False)
    costs.record_outcome(False, helped=False)
    assert not costs.worth_saving(1000, 1000, 1 / 4)
    assert costs.worth_keeping(1000, exact=True)


def test_what_was_stopped_is_tried_again_later():
    assert engine(MEMORY_MS + 1, read=0.1, restore=0.2).worth_restoring(8000, 8000)
    failed = {"prefixes": [(0, 0.0)] * 3}
    assert not CostModel(failed, MEMORY_MS - 1).helps(exact=True)
    assert CostModel(failed, MEMORY_MS + 1).helps(exact=True)
