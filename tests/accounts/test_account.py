"""An account's record and the indexes that follow it."""

import pytest

from llm_server.accounts.keys import Account
from llm_server.accounts.teams import Teams
from llm_server.errors import GatewayError


def test_address_and_team_follow_an_account_through_its_life(limited):
    made = limited()
    accounts, teams = made.accounts, Teams(made.queue.store)
    assert accounts.add(Account("kim", team="vision", email="Kim@Example.org"))
    assert not accounts.add(Account("kim", tier="other"))
    assert accounts.add(Account("late", email="kim@example.org"))
    assert accounts.by_email("KIM@example.ORG") == Account("kim", team="vision", email="Kim@Example.org")
    assert accounts.by_email("\N{KELVIN SIGN}im@example.org") is None
    assert (teams.members("vision"), accounts.keys_of("kim")) == (["kim"], [])

    accounts.update("kim", team="speech", email="k@example.org")
    assert (teams.members("vision"), teams.members("speech")) == ([], ["kim"])
    assert accounts.by_email("k@example.org").name == "kim"
    with accounts.deleting("kim"):
        pass
    assert (accounts.by_email("k@example.org"), teams.members("speech")) == (None, [])


@pytest.mark.parametrize("state", ["pending", "suspended"])
def test_only_an_active_account_is_served(limited, state):
    made = limited()
    secret, _ = made.accounts.create("kim")
    made.accounts.update("kim", state=state)
    with pytest.raises(GatewayError) as refusal:
        made.look(secret)
    assert (refusal.value.status, refusal.value.code) == (403, f"account_{state}")
    made.accounts.update("kim", state="active")
    assert made.look(secret).account.name == "kim"


def test_expired_key_is_extended_and_named_with_the_same_secret(limited):
    made = limited()
    secret, key = made.accounts.create("kim", expires=1, key_name="old", self_made=True)
    assert made.accounts.change_key(key.id, name="laptop / é").expires == 1
    made.accounts.change_key(key.id, expires=32_000_000_000)
    found = made.look(secret).key
    assert (found.name, found.expires, found.self_made) == ("laptop / é", 32_000_000_000, True)
    made.accounts.revoke(key.id)
    with pytest.raises(GatewayError, match="does not exist"):
        made.accounts.change_key(key.id, expires=0)
