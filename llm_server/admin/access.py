"""Who may see and change what: a bearer key, or a session's cookie with its CSRF token."""

import logging

from flask import Blueprint, Response, g, request
from msgspec import Struct

from llm_server.accounts import sessions
from llm_server.accounts.keys import Accounts, KeyRecord
from llm_server.admin.cookies import SAFE_METHODS, csrf_token, require_json, session_in, set_cookie
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.errors import GatewayError
from llm_server.pipeline.listing import chat_models
from llm_server.usage import audit

log = logging.getLogger(__name__)
blueprint = Blueprint("access", __name__, url_prefix="/admin/api")

COOKIE = "llm_server_session"


class SignIn(Struct):
    key: str


def guarded(name: str, url_prefix: str = "/admin/api") -> Blueprint:
    """A blueprint whose every route needs an admin key, and whose changes are closed to read-only ones."""
    routes = Blueprint(name, __name__, url_prefix=url_prefix)
    routes.before_request(_guard)
    return routes


def operator() -> KeyRecord:
    key: KeyRecord = g.operator
    return key


def record(action: str, target: str = "", detail: str = "") -> None:
    ctx = current()
    log.info("%s %s %r by %s", ctx.id, action, target, operator().id)
    key = operator()
    audit.record(ctx.pipeline.store, key.account, key.id, action, target, detail)


@blueprint.post("/session")
def sign_in() -> Response:
    ctx = current()
    require_json()
    ctx.pipeline.heartbeat.check()
    secret = ctx.body(SignIn).key.strip()
    token, g.operator = sessions.sign_in_admin(ctx.pipeline.store, ctx.pipeline.config, secret, ctx.address)
    if operator().role == "admin":  # else read-only sign-ins could push real actions out of the audit log
        record("sign_in")
    response = _describe(token)
    set_cookie(response, COOKIE, token)
    return response


@blueprint.get("/session")
def session() -> Response:
    g.operator = _identify()
    return _describe(request.cookies.get(COOKIE, ""))


@blueprint.delete("/session")
def sign_out() -> Response:
    _identify()
    sessions.sign_out(current().pipeline.store, request.cookies.get(COOKIE, ""))
    response = json_response({"signed_out": True})
    response.delete_cookie(COOKIE, path=None)
    return response


def _guard() -> None:
    g.operator = _identify()
    if operator().role != "admin" and request.method not in SAFE_METHODS:
        raise GatewayError(403, "read_only_key", "This key is read-only.")


def _identify() -> KeyRecord:
    ctx = current()
    ctx.pipeline.heartbeat.check()
    if ctx.secret:
        return sessions.admin_key(ctx.pipeline.store, ctx.pipeline.config, ctx.secret)
    session = session_in(COOKIE)
    if key := session and session.admin_key(ctx.pipeline.config):
        return key
    message = "Sign in at /admin, or send an admin key as 'Authorization: Bearer KEY'."
    raise GatewayError(401, "missing_api_key", message)


def _describe(token: str) -> Response:
    key, pipeline = operator(), current().pipeline
    return json_response(
        {
            "account": key.account,
            "key": key.id,
            "role": key.role,
            "csrf_token": csrf_token(token) if token else None,
            "tiers": list(pipeline.config.tiers),
            "models": list(pipeline.config.models),
            "chat_models": chat_models(pipeline, Accounts(pipeline.store).account(key.account)),
        }
    )
