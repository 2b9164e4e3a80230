"""Listing and searching accounts, for the admin pages and the command line."""

import re

import msgspec
from msgspec import Struct, structs

from llm_server.accounts.keys import Account, Accounts, KeyRecord, digest
from llm_server.store.connection import Store

_HINT = re.compile(r"(?:(?:sk-)?(?:…|\.\.\.))?(\S{4})")  # with or without what lists show before it


class AccountListing(Struct, frozen=True):
    account: Account
    keys: list[KeyRecord]
    key_count: int


def search(
    store: Store, text: str, offset: int, limit: int, *, team: str = "", state: str = ""
) -> tuple[list[AccountListing], int]:
    """One page of matches, and their total.

    `text` is part of an account's name or address, or it is a key: its id, its secret or its last four
    characters. An account that is found by a key is listed with that key alone.
    """
    if not (text or team or state):
        page = store.redis.zrange(store.names.accounts, offset, offset + limit - 1)
        return listings(store, [name.decode() for name in page]), store.redis.zcard(store.names.accounts)
    accounts = Accounts(store)
    if key := accounts.key(text) or accounts.key_by_digest(digest(text)):
        named, keys = set(), [key]
    else:
        named = {account.name for account in matching(store, text, team=team, state=state)}
        hint = _HINT.fullmatch(text)
        keys = [key for key, _ in accounts.list() if key.hint == hint[1]] if hint else []
    names = sorted(named | {key.account for key in keys})
    return [
        each
        if each.account.name in named
        else structs.replace(each, keys=[k for k in each.keys if k in keys])
        for each in listings(store, names[offset : offset + limit])
    ], len(names)


def matching(store: Store, text: str = "", *, team: str = "", state: str = "") -> list[Account]:
    """By name. An empty argument matches every account."""
    index, wanted = store.names.team_members + team if team else store.names.accounts, text.casefold()
    return [
        account
        for account in Accounts(store).accounts([name.decode() for name in store.redis.zrange(index, 0, -1)])
        if state in ("", account.state) and wanted in f"{account.name}\n{account.email}".casefold()
    ]


def account_json(account: Account) -> dict[str, object]:
    fields = ("name", "tier", "models", "team", "state", "email", "frontend")
    return {field: getattr(account, field) for field in fields}


def key_count(store: Store) -> int:
    return int(store.redis.hlen(store.names.key_ids))


def listings(store: Store, accounts: list[str]) -> list[AccountListing]:
    redis, names = store.redis, store.names
    with redis.pipeline(transaction=False) as pipe:
        for name in accounts:
            pipe.get(names.account + name).smembers(names.account_keys + name)
        rows = pipe.execute()
    keys: dict[str, list[KeyRecord]] = {name: [] for name in accounts}
    for key in Accounts(store).keys([key_id for ids in rows[1::2] for key_id in ids]):
        keys[key.account].append(key)
    return [
        AccountListing(
            msgspec.json.decode(stored, type=Account),
            sorted(keys[name], key=lambda k: (k.created, k.id)),
            len(keys[name]),
        )
        for name, stored in zip(accounts, rows[::2], strict=True)
        if stored
    ]
