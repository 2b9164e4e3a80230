"""Accounts and keys: searching, creating, importing, changing and revoking."""

import time
from typing import Annotated, Literal
from urllib.parse import unquote

from flask import Response, request
from msgspec import Meta, Struct, structs

from llm_server.accounts import directory
from llm_server.accounts.importing import Import, ImportedRow
from llm_server.accounts.key_attempts import Attempt, superseded_keys
from llm_server.accounts.keys import KeyRecord, KeyRole
from llm_server.accounts.management import AccountChange, Management
from llm_server.accounts.roster import MAX_BYTES
from llm_server.admin.access import guarded, operator, record
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.paging import Page
from llm_server.admin.usage import DEFAULT_DAYS, used_json
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.config import DAY
from llm_server.errors import GatewayError, invalid, not_found
from llm_server.store.connection import StoreError, unavailable
from llm_server.usage.daily import today, totals_of

blueprint = guarded("keys")

Days = Annotated[float, Meta(gt=0, le=36_500)]


class Search(Page):
    search: str = ""
    name: str = ""
    team: str = ""
    state: Literal["active", "pending", "suspended", ""] = ""


class AccountFields(Struct, forbid_unknown_fields=True):
    name: str
    tier: str | None = None
    models: list[str] | None = None  # empty: all of them
    team: str | None = None
    email: str | None = None

    @property
    def change(self) -> AccountChange:
        return AccountChange(self.tier, self.models, self.team, self.email)


class Change(AccountFields, forbid_unknown_fields=True):
    state: Literal["active", "suspended", "approved"] | None = None  # the last undoes no suspension
    people: bool = False


class NewKey(AccountFields, forbid_unknown_fields=True):
    role: KeyRole = "user"
    frontend: bool = False
    expires_in_days: Days | None = None
    attempt: Attempt = ""


class Extension(Struct, forbid_unknown_fields=True):
    expires_in_days: Days | None


class ImportOptions(Struct, forbid_unknown_fields=True):
    dry_run: bool = False
    make_keys: bool = True


def management() -> Management:
    pipeline = current().pipeline
    return Management(pipeline.store, pipeline.config, record)


@blueprint.get("/keys")
def search() -> Response:
    pipeline, wanted = current().pipeline, query(Search)
    store = pipeline.store
    catch_up(pipeline)
    if wanted.name:
        listings = directory.listings(store, [wanted.name])
        count = len(listings)
    else:
        # A search for a secret comes in a header, since proxies log addresses.
        text = (unquote(request.headers.get("x-search", "")) or wanted.search).strip()
        listings, count = directory.search(
            store, text, wanted.offset, wanted.limit, team=wanted.team, state=wanted.state
        )
    last = today(store)
    used = totals_of(store, [each.account.name for each in listings], last - DEFAULT_DAYS + 1, last)
    accounts = [
        directory.account_json(each.account)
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
    began, asked = time.time(), current().body(NewKey)
    secret, key = management().create_key(
        asked.name,
        asked.change,
        role=asked.role,
        expires=expiry_in(asked.expires_in_days),
        frontend=asked.frontend,
    )
    for unseen in superseded_keys(management().store, operator().id, asked.attempt, key, began):
        management().revoke_keys(unseen.id)
    return json_response(_key(key) | {"account": key.account, "secret": secret}, 201)


@blueprint.patch("/keys/<key_id>")
def extend(key_id: str) -> Response:
    expires = expiry_in(current().body(Extension).expires_in_days)
    return json_response(_key(management().extend_key(_key_with_id(key_id), expires)))


@blueprint.delete("/keys/<key_id>")
def revoke(key_id: str) -> Response:
    management().revoke_keys(_key_with_id(key_id).id)
    return json_response({"id": key_id, "revoked": True})


@blueprint.patch("/accounts")
def change() -> Response:
    """The name is in the body, since one such as ".." or "a/b" cannot be part of a path."""
    asked, account = current().body(Change), None
    if asked.change != AccountChange():
        account = management().change_account(asked.name, asked.change, with_people=asked.people)
    if asked.state == "approved":
        (account,) = management().approve([asked.name])
    elif asked.state:
        account = management().set_state(asked.name, asked.state)
    if account is None:
        raise invalid("Give 'tier', 'models', 'team', 'email' or 'state'.")
    return json_response(directory.account_json(account))


@blueprint.post("/accounts/import")
def import_accounts() -> Response:
    """The body is the file itself."""
    ctx, options = current(), query(ImportOptions)
    data = ctx.read(min(MAX_BYTES, ctx.pipeline.config.limits.max_body_bytes))
    planned, done = Import(management(), data, make_keys=options.make_keys), list[ImportedRow]()
    stopped = None
    try:
        done += planned.rows if options.dry_run else planned.apply()
    except (GatewayError, StoreError) as error:
        if not done:
            raise
        # The keys that were made cannot be shown again, so they are sent with the reason.
        stopped = (error if isinstance(error, GatewayError) else unavailable(error)).message
    rows = [structs.asdict(row) | {"secret": row.secret or None} for row in done]
    return json_response({"rows": rows, "notes": planned.notes, "stopped": stopped})


def _key_with_id(key_id: str) -> KeyRecord:
    if (key := management().accounts.key(key_id)) is None:
        raise not_found("A key with this id")
    return key


def expiry_in(days: float | None) -> int:
    return round(time.time() + days * DAY) if days else 0


def _key(key: KeyRecord) -> dict[str, object]:
    fields = ("id", "role", "hint", "created", "name", "frontend", "self_made")
    return {field: getattr(key, field) for field in fields} | {"expires": key.expires or None}
