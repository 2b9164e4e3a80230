"""The ways in to /account: a provider, an invitation, a sign-in link or a key.

No attempt is counted against an address, so that a class can come from one. The secrets cannot be guessed.
"""

import secrets
from typing import Annotated
from urllib.parse import urlsplit

from flask import Blueprint, Response, request
from msgspec import Meta, Struct

from llm_server.accounts import sessions
from llm_server.accounts.identities import Identity, link_path
from llm_server.accounts.invitations import Invitations
from llm_server.accounts.joining import Joining
from llm_server.admin import access
from llm_server.admin.cookies import csrf_token, require_json, session_in, set_cookie
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.config import OidcConfig
from llm_server.errors import GatewayError
from llm_server.usage import audit

# Every route is directly in this folder, which is what a browser keeps its cookies to.
blueprint = Blueprint("sign_in", __name__, url_prefix="/account/api")

COOKIE = "llm_server_account"
FLOW_COOKIE = "llm_server_sign_in"
FLOW_SECONDS = 900  # for signing in at the provider

Secret = Annotated[str, Meta(max_length=4096)]


class SignIn(Struct, forbid_unknown_fields=True):
    key: Secret = ""
    link: Secret = ""


class Invited(Struct):
    invitation: Secret
    name: Annotated[str, Meta(max_length=1000)] = ""


class Start(Struct):
    # The page tells its own address, since only the browser knows what a proxy has put in front of it.
    # The provider accepts no address but those that are registered with it.
    redirect_uri: Annotated[str, Meta(max_length=2000, pattern=r"^https?://[\w.~%:/\[\]@+=-]+/account\Z")]


class Finish(Start):
    state: Secret
    code: Secret


@blueprint.before_request
def _check() -> None:
    if request.method == "POST":
        require_json()
    current().pipeline.heartbeat.check()


def signed_in() -> sessions.Session:
    ctx = current()
    session = sessions.by_key(ctx.pipeline.store, ctx.secret) if ctx.secret else session_in(COOKIE)
    if session is None:
        raise GatewayError(401, "missing_api_key", "Sign in at /account.")
    return session


def open_session(session: sessions.Session, *, link: str = "", admin_path: str = "") -> Response:
    """`link` is a new sign-in link's secret. With `admin_path`, the same session opens the admin pages."""
    token = sessions.open_session(current().pipeline.store, session.holder)
    response = json_response(_described(session, token) | ({"link": link_path(link)} if link else {}))
    set_cookie(response, COOKIE, token)
    if admin_path:
        set_cookie(response, access.COOKIE, token, path=admin_path)
    return response


@blueprint.get("/session")
def describe() -> Response:
    return json_response(_described(signed_in(), request.cookies.get(COOKIE, "")))


@blueprint.post("/session")
def with_key_or_link() -> Response:
    ctx = current()
    asked = ctx.body(SignIn)
    if asked.link:
        return open_session(_joining().by_link(asked.link.strip()))
    return open_session(sessions.by_key(ctx.pipeline.store, asked.key.strip()))


@blueprint.delete("/session")
def sign_out() -> Response:
    signed_in()
    sessions.sign_out(current().pipeline.store, request.cookies.get(COOKIE, ""))
    response = json_response({"signed_out": True})
    response.delete_cookie(COOKIE, path=None)
    return response


@blueprint.post("/invitation")
def describe_invitation() -> Response:
    ctx = current()
    found = Invitations(ctx.pipeline.store, ctx.pipeline.config).usable(ctx.body(Invited).invitation)
    return json_response({"tier": found.tier, "team": found.team, "access_until": found.access_until or None})


@blueprint.post("/join")
def join() -> Response:
    asked = current().body(Invited)
    session, link = _joining().by_invitation(asked.invitation, asked.name)
    return open_session(session, link=link)


@blueprint.post("/oidc-start")
def start() -> Response:
    settings = _provider()
    from llm_server.accounts import oidc  # Authlib is large, and most servers never need it

    flow = secrets.token_urlsafe(32)
    url = oidc.authorization_url(settings, flow, current().body(Start).redirect_uri)
    response = json_response({"url": url})
    set_cookie(response, FLOW_COOKIE, flow, FLOW_SECONDS)
    return response


@blueprint.post("/oidc-finish")
def finish() -> Response:
    settings, ctx = _provider(), current()
    from llm_server.accounts import oidc

    asked, flow = ctx.body(Finish), request.cookies.get(FLOW_COOKIE, "")
    person = oidc.person_for(settings, flow, asked.redirect_uri, asked.state, asked.code)
    session, admin_path = _joining().by_provider(settings, person), ""
    if session.admin_key(ctx.pipeline.config):
        audit.record(ctx.pipeline.store, session.account.name, session.holder.id, "sign_in")
        admin_path = urlsplit(asked.redirect_uri).path.removesuffix("/account") + "/admin/api"
    response = open_session(session, admin_path=admin_path)
    response.delete_cookie(FLOW_COOKIE, path=None)
    return response


def _provider() -> OidcConfig:
    if settings := current().pipeline.config.auth.oidc:
        return settings
    raise GatewayError(404, "no_provider", "This server has no sign-in provider.")


def _joining() -> Joining:
    pipeline = current().pipeline
    return Joining(pipeline.store, pipeline.config)


def _described(session: sessions.Session, token: str) -> dict[str, object]:
    holder = session.holder
    return {
        "account": session.account.name,
        "state": session.account.state,
        "method": ("provider" if holder.issuer else "link") if isinstance(holder, Identity) else "key",
        "admin": isinstance(holder, Identity) and bool(session.admin_key(current().pipeline.config)),
        "csrf_token": csrf_token(token) if token else None,
    }
