from workers.gains import MEMORY_MS, Gains


def engine(now=0, **ms_per_token):
    return Gains({name: [(0, ms), (0, 5 * ms)] for name, ms in ms_per_token.items()}, now)


def test_unmeasured_engine_is_tried():
    assert engine().worth_restoring(100_000, 50)
    assert engine(read=0.01).worth_saving(100_000, 50, exact=False)


def test_nothing_is_saved_or_restored_where_reading_is_quicker():
    gains = engine(read=0.1, save=0.2, restore=0.2)
    assert not gains.worth_restoring(8000, 8000)
    assert not gains.worth_saving(8000, 8000, exact=True)


def test_large_state_is_not_restored_for_a_small_gain():
    gains = engine(read=1, restore=0.1)
    assert gains.worth_restoring(20_000, 3000)
    assert not gains.worth_restoring(20_000, 1000)


def test_conversation_is_saved_once_enough_of_it_is_new():
    gains = engine(read=2, save=0.1, restore=0.05)
    assert not gains.worth_saving(10_000, 1900, exact=False)
    assert gains.worth_saving(10_000, 2100, exact=False)


def test_useless_restores_stop_their_own_kind_only():
    gains = engine()
    for helped in (False, False, True, False, False):
        gains.ended(False, helped=helped)
    assert gains.helps(exact=False)
    gains.ended(False, helped=False)
    assert not gains.worth_saving(1000, 1000, exact=False)
    assert gains.worth_saving(1000, 1000, exact=True)


def test_what_was_stopped_is_tried_again_later():
    assert engine(MEMORY_MS + 1, read=0.1, restore=0.2).worth_restoring(8000, 8000)
    failed = {"prefixes": [(0, 0.0)] * 3}
    assert not Gains(failed, MEMORY_MS - 1).helps(exact=True)
    assert Gains(failed, MEMORY_MS + 1).helps(exact=True)
