"""Sessions in cookies, and their CSRF tokens, for the admin and account pages alike."""

import hmac

from flask import Response, request

from llm_server.accounts import sessions
from llm_server.api.context import current
from llm_server.errors import GatewayError

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


def set_cookie(
    response: Response,
    name: str,
    value: str,
    seconds: int = sessions.SESSION_SECONDS,
    path: str | None = None,
) -> None:
    """With no path, a browser keeps the cookie to the route's folder, under whatever prefix a proxy adds."""
    secure = request.is_secure or request.headers.get("origin", "").startswith("https://")
    response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="Strict")


def require_json() -> None:
    """Against CSRF before there is a session: another site's form cannot send JSON."""
    if not request.is_json:
        raise GatewayError(415, "unsupported_media_type", "Send the body as application/json.")


def session_in(cookie: str) -> sessions.Session | None:
    """The session that a cookie holds. A request that changes something must bring its CSRF token."""
    pipeline, token = current().pipeline, request.cookies.get(cookie)
    session = sessions.by_token(pipeline.store, pipeline.config, token) if token else None
    if session and token and request.method not in SAFE_METHODS:
        sent = request.headers.get("x-csrf-token", "")
        if not hmac.compare_digest(sent.encode(), csrf_token(token).encode()):
            message = "The x-csrf-token header is missing or old. Reload the page."
            raise GatewayError(403, "csrf_token", message)
    return session


def csrf_token(session_token: str) -> str:
    return hmac.new(session_token.encode(), b"csrf", "sha256").hexdigest()
