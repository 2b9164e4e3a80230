"""What a person can see and do on /account. With only a key, they can look and chat but change nothing."""

import logging
import time

from flask import Blueprint, Response, g
from msgspec import Struct, structs

from llm_server.accounts import own_keys
from llm_server.accounts.callers import Caller, inactive
from llm_server.accounts.identities import Identities, Identity
from llm_server.accounts.joining import Joining
from llm_server.accounts.key_attempts import Attempt, superseded_keys
from llm_server.accounts.keys import Accounts, KeyRecord
from llm_server.accounts.sessions import Session
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.playground import stream_chat
from llm_server.admin.portal.sign_in import open_session, signed_in
from llm_server.admin.public import limits_and_usage
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.errors import GatewayError, not_found
from llm_server.scheduler.failures import CLIENT_LEFT
from llm_server.usage.recent import recent_requests

log = logging.getLogger(__name__)
blueprint = Blueprint("own_account", __name__, url_prefix="/account/api")

ERRORS_LISTED = 20
KEYS_LISTED = 100


class KeyName(Struct, forbid_unknown_fields=True):
    name: str = ""


class NewKey(KeyName, forbid_unknown_fields=True):
    attempt: Attempt = ""


@blueprint.before_request
def _guard() -> None:
    current().pipeline.heartbeat.check()
    g.session = signed_in()
    if _session().account.state != "active":
        raise inactive(_session().account)


@blueprint.get("/usage")
def usage() -> Response:
    pipeline, caller = current().pipeline, _caller(count=False)
    catch_up(pipeline)
    more = {"team": caller.account.team or None, "errors": _errors()}
    return json_response(more | limits_and_usage(pipeline, caller))


@blueprint.get("/keys")
def keys() -> Response:
    pipeline = current().pipeline
    newest = Accounts(pipeline.store).keys_of(_session().account.name)[::-1][:KEYS_LISTED]
    return json_response({"keys": [_key(key) for key in newest], "days": pipeline.config.auth.own_key_days})


@blueprint.post("/keys")
def create_key() -> Response:
    ctx, identity = current(), _identity()
    store, began, asked = ctx.pipeline.store, time.time(), ctx.body(NewKey)
    secret, key = own_keys.create_own_key(store, ctx.pipeline.config, identity, asked.name.strip())
    for unseen in superseded_keys(store, identity.id, asked.attempt, key, began):
        Accounts(store).revoke(unseen.id)
    log.info("%s %r made their own key %s", ctx.id, key.account, key.id)
    return json_response(_key(key) | {"secret": secret}, 201)


@blueprint.patch("/keys/<key_id>")
def rename_key(key_id: str) -> Response:
    ctx, key = current(), _changeable_key(key_id)
    name = ctx.body(KeyName).name.strip()
    return json_response(_key(Accounts(ctx.pipeline.store).change_key(key.id, name=name)))


@blueprint.delete("/keys/<key_id>")
def revoke_key(key_id: str) -> Response:
    ctx, key = current(), _changeable_key(key_id)
    Accounts(ctx.pipeline.store).revoke(key.id)
    log.info("%s %r revoked their own key %s", ctx.id, key.account, key.id)
    return json_response({"id": key.id, "revoked": True})


@blueprint.post("/link")
def replace_link() -> Response:
    pipeline, identity = current().pipeline, _identity()
    if identity.issuer:  # a link would outlast their place at the provider
        raise GatewayError(403, "no_link", "You sign in through the provider, so you have no link.")
    secret, _ = Identities(pipeline.store).new_link(identity.account)
    return open_session(Joining(pipeline.store, pipeline.config).by_link(secret), link=secret)


@blueprint.post("/chat")
def chat() -> Response:
    ctx = current()
    ctx.caller = caller = _caller(count=True)
    caller.check_limit()
    if caller.key and caller.key.role == "read-only":
        raise GatewayError(403, "read_only_key", "This key is read-only.")
    return stream_chat(ctx, shows_prompt=False)


def _session() -> Session:
    session: Session = g.session
    return session


def _caller(*, count: bool) -> Caller:
    session = _session()
    caller = current().pipeline.callers.without_key(session.account, count=count)
    return structs.replace(caller, key=session.holder) if isinstance(session.holder, KeyRecord) else caller


def _identity() -> Identity:
    """If a key could make others, whoever had found one would keep access after it was revoked."""
    if isinstance(holder := _session().holder, Identity):
        return holder
    message = "A key cannot make or change keys. Sign in through the provider, or with your sign-in link."
    raise GatewayError(403, "sign_in_required", message)


def _changeable_key(key_id: str) -> KeyRecord:
    account, key = _identity().account, Accounts(current().pipeline.store).key(key_id)
    if key is None or key.account != account:
        raise not_found("A key of yours with this id")
    if not _is_personal(key):
        raise GatewayError(403, "operator_key", "Only an operator can change an admin's or a frontend's key.")
    return key


def _is_personal(key: KeyRecord) -> bool:
    return key.role == "user" and not key.frontend


def _key(key: KeyRecord) -> dict[str, object]:
    shown = {field: getattr(key, field) for field in ("id", "name", "hint", "created", "self_made")}
    return shown | {"expires": key.expires or None, "changeable": _is_personal(key)}


def _errors() -> list[dict[str, object]]:
    """Only what the client was told. A failure's reason and engine are for the operator."""
    name, fields = _session().account.name, ("request", "key", "status", "code", "message", "param")
    own = (each for each in recent_requests(current().pipeline.store) if each.account == name)
    failed = [each for each in own if each.status >= 400 and each.status != CLIENT_LEFT.status]
    return [
        {"at": each.at / 1000} | {field: getattr(each, field) for field in fields}
        for each in failed[:ERRORS_LISTED]
    ]
