"""Accounts a page at a time, so that looking at some does not cost reading them all."""

import msgspec
from msgspec import Struct

from llm_server.store.accounts import Account, Accounts, KeyRecord
from llm_server.store.connection import Store

KEYS_LISTED = 20  # of one account; its others are found by their ids


class Listing(Struct, frozen=True):
    account: Account
    keys: list[KeyRecord]
    key_count: int


def search(store: Store, text: str, offset: int, limit: int) -> tuple[list[Listing], int]:
    """The owner of the key whose id is `text`, or else the accounts with it in their names; and how many."""
    if key := Accounts(store).key(text):
        found = _listings(store, [key.account])
        return [Listing(each.account, [key], each.key_count) for each in found][offset:], len(found)
    if not text:
        page = store.redis.zrange(store.names.accounts, offset, offset + limit - 1)
        return _listings(store, [name.decode() for name in page]), store.redis.zcard(store.names.accounts)
    wanted = text.casefold()
    names = map(bytes.decode, store.redis.zrange(store.names.accounts, 0, -1))
    matches = [name for name in names if wanted in name.casefold()]
    return _listings(store, matches[offset : offset + limit]), len(matches)


def key_count(store: Store) -> int:
    return int(store.redis.hlen(store.names.key_ids))


def _listings(store: Store, accounts: list[str]) -> list[Listing]:
    redis, names = store.redis, store.names
    with redis.pipeline(transaction=False) as pipe:
        for name in accounts:
            ids = names.account_keys + name
            pipe.get(names.account + name).scard(ids).srandmember(ids, KEYS_LISTED)
        rows = pipe.execute()
    keys: dict[str, list[KeyRecord]] = {name: [] for name in accounts}
    for key in Accounts(store).keys([key_id for ids in rows[2::3] for key_id in ids]):
        keys[key.account].append(key)
    return [
        Listing(msgspec.json.decode(stored, type=Account), sorted(keys[name], key=lambda k: k.created), count)
        for name, stored, count in zip(accounts, rows[::3], rows[1::3], strict=True)
        if stored
    ]
