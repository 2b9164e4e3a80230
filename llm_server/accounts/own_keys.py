"""The keys that people make for themselves. They last only while their owner keeps signing in."""

from collections.abc import Callable
from contextlib import suppress

from llm_server.accounts.identities import Identity
from llm_server.accounts.keys import Accounts, KeyRecord
from llm_server.config import DAY, Config
from llm_server.errors import GatewayError
from llm_server.store.connection import Store

MAX_OWN_KEYS = 20


def expiry_for(identity: Identity, config: Config) -> int:
    expires = identity.signed_in + round(config.auth.own_key_days * DAY)
    return min(expires, identity.access_until or expires)


def create_own_key(store: Store, config: Config, identity: Identity, name: str) -> tuple[str, KeyRecord]:
    accounts = Accounts(store)
    secret, key = accounts.create(
        identity.account, expires=expiry_for(identity, config), key_name=name, self_made=True
    )
    # Counted afterwards, so that requests that come at once cannot pass the limit together.
    if sum(each.self_made for each in accounts.keys_of(identity.account)) > MAX_OWN_KEYS:
        accounts.revoke(key.id)
        raise GatewayError(409, "too_many_keys", f"You have made {MAX_OWN_KEYS} keys. Revoke one first.")
    return secret, key


def renew_own_keys(store: Store, config: Config, identity: Identity) -> None:
    """Expired keys work again, and a key that an operator has extended further keeps its date."""
    renewed = expiry_for(identity, config)
    _set_expiry(store, identity.account, renewed, lambda expires: 0 < expires < renewed)


def end_own_keys_by(store: Store, account: str, last: int) -> None:
    _set_expiry(store, account, last, lambda expires: not 0 < expires <= last)


def _set_expiry(store: Store, account: str, expires: int, applies_to: Callable[[int], bool]) -> None:
    accounts = Accounts(store)
    for key in accounts.keys_of(account):
        if key.self_made and applies_to(key.expires):
            with suppress(GatewayError):  # it has just been revoked
                accounts.change_key(key.id, expires=expires)
