"""Who may see and change what: a bearer key, or a session's cookie with its CSRF token."""

import hmac
import logging

from flask import Blueprint, Response, g, request
from msgspec import Struct

from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.errors import GatewayError
from llm_server.store import audit, sessions
from llm_server.store.accounts import KeyRecord

log = logging.getLogger(__name__)
blueprint = Blueprint("access", __name__, url_prefix="/admin/api")

COOKIE = "llm_server_session"
_LOOKING = ("GET", "HEAD", "OPTIONS")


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
    exchange = current()
    log.info("%s %s %r by %s", exchange.id, action, target, operator().id)
    audit.record(exchange.pipeline.store, operator(), action, target, detail)


@blueprint.post("/session")
def sign_in() -> Response:
    exchange = current()
    # Another site's form cannot send this type, so it cannot sign a browser in or use up its attempts.
    if not request.is_json:
        raise GatewayError(415, "unsupported_media_type", "Send the key as application/json.")
    exchange.pipeline.presence.check()
    secret = exchange.body(SignIn).key.strip()
    token, g.operator = sessions.sign_in(exchange.pipeline.store, secret, exchange.address)
    if operator().role == "admin":  # an onlooker could otherwise push real actions out of the log
        record("sign_in")
    response = _describe(token)
    # With no path, a browser keeps the cookie to this route's folder, under whatever prefix a proxy adds.
    response.set_cookie(
        COOKIE,
        token,
        max_age=sessions.SESSION_SECONDS,
        path=None,
        secure=request.is_secure or request.headers.get("origin", "").startswith("https://"),
        httponly=True,
        samesite="Strict",
    )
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
    if operator().role != "admin" and request.method not in _LOOKING:
        raise GatewayError(403, "read_only_key", "This key is read-only.")


def _identify() -> KeyRecord:
    exchange = current()
    exchange.pipeline.presence.check()
    if exchange.secret:
        return sessions.admin_key(exchange.pipeline.store, exchange.secret)
    token = request.cookies.get(COOKIE)
    key = sessions.session_key(exchange.pipeline.store, token) if token else None
    if not token or not key:
        message = "Sign in at /admin, or send an admin key as 'Authorization: Bearer KEY'."
        raise GatewayError(401, "missing_api_key", message)
    sent = request.headers.get("x-csrf-token", "").encode()
    if request.method not in _LOOKING and not hmac.compare_digest(sent, _csrf_token(token).encode()):
        raise GatewayError(403, "csrf_token", "The x-csrf-token header is missing or old. Reload the page.")
    return key


def _csrf_token(session_token: str) -> str:
    return hmac.new(session_token.encode(), b"csrf", "sha256").hexdigest()


def _describe(token: str) -> Response:
    key, config = operator(), current().pipeline.config
    return json_response(
        {
            "account": key.account,
            "key": key.id,
            "role": key.role,
            "csrf_token": _csrf_token(token) if token else None,
            "tiers": list(config.tiers),
            "models": list(config.models),
        }
    )
