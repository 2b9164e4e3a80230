"""Accounts and keys: searching, creating, changing and revoking."""

import time
from typing import Annotated

from flask import Response
from msgspec import Meta, Struct

from llm_server.admin.access import guarded, record
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.paging import Page
from llm_server.admin.usage import USUAL_DAYS, used_json
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.api.paging import query
from llm_server.config import DAY, Config
from llm_server.errors import invalid, not_found
from llm_server.store import directory
from llm_server.store.accounts import Account, Accounts, KeyRecord, KeyRole
from llm_server.store.usage import today, totals_of

blueprint = guarded("keys")


class Search(Page):
    search: str = ""


class Change(Struct, forbid_unknown_fields=True):
    name: str
    tier: str | None = None
    models: list[str] | None = None  # empty: all of them


class NewKey(Change, forbid_unknown_fields=True):
    role: KeyRole = "user"
    expires_in_days: Annotated[float, Meta(gt=0, le=36_500)] | None = None


@blueprint.get("/keys")
def search() -> Response:
    pipeline, wanted = current().pipeline, query(Search)
    store = pipeline.store
    catch_up(pipeline)
    listings, count = directory.search(store, wanted.search.strip(), wanted.offset, wanted.limit)
    last = today(store)
    used = totals_of(store, [each.account.name for each in listings], last - USUAL_DAYS + 1, last)
    accounts = [
        _account(each.account)
        | {
            "keys": [_key(key) for key in each.keys],
            "key_count": each.key_count,
            "usage": used_json(used[each.account.name]),
        }
        for each in listings
    ]
    return json_response({"accounts": accounts, "count": count, "key_count": directory.key_count(store)})


@blueprint.post("/keys")
def create() -> Response:
    exchange = current()
    asked, accounts = exchange.body(NewKey), Accounts(exchange.pipeline.store)
    models = _checked(asked, exchange.pipeline.config)
    expires = round(time.time() + asked.expires_in_days * DAY) if asked.expires_in_days else 0
    secret, key = accounts.create(
        asked.name, tier=asked.tier, models=models, role=asked.role, expires=expires
    )
    record("create_key", asked.name, ", ".join([f"{key.role} key {key.id}", *_changes(asked)]))
    return json_response(_key(key) | {"account": key.account, "secret": secret}, 201)


@blueprint.delete("/keys/<key_id>")
def revoke(key_id: str) -> Response:
    accounts = Accounts(current().pipeline.store)
    if (key := accounts.key(key_id)) is None:
        raise not_found("A key with this id")
    accounts.revoke(key.id)
    record("revoke_key", key.account, f"{key.role} key {key.id}")
    return json_response({"id": key.id, "revoked": True})


@blueprint.patch("/accounts")
def change() -> Response:
    """The name is in the body, since one such as ".." or "a/b" cannot be part of a path."""
    exchange = current()
    asked = exchange.body(Change)
    if not _changes(asked):
        raise invalid("Give 'tier', 'models' or both.")
    models = _checked(asked, exchange.pipeline.config)
    account = Accounts(exchange.pipeline.store).update(asked.name, tier=asked.tier, models=models)
    record("change_account", account.name, ", ".join(_changes(asked)))
    return json_response(_account(account))


def _checked(asked: Change, config: Config) -> list[str] | None:
    if asked.tier is not None and asked.tier not in config.tiers:
        message = f"There is no tier {asked.tier[:100]!r}. The settings have: {', '.join(config.tiers)}."
        raise invalid(message, "tier")
    for name in asked.models or ():
        if name not in config.models:
            message = f"There is no model {name[:200]!r}. The settings have: {', '.join(config.models)}."
            raise invalid(message, "models")
    return None if asked.models is None else list(dict.fromkeys(asked.models))


def _changes(asked: Change) -> list[str]:
    changes = [] if asked.tier is None else [f"tier {asked.tier}"]
    if asked.models is not None:
        changes.append(f"models {' '.join(dict.fromkeys(asked.models)) or '(all)'}")
    return changes


def _account(account: Account) -> dict[str, object]:
    return {"name": account.name, "tier": account.tier, "models": account.models}


def _key(key: KeyRecord) -> dict[str, object]:
    expires = key.expires or None
    return {"id": key.id, "role": key.role, "hint": key.hint, "created": key.created, "expires": expires}
