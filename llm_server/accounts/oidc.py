"""OpenID Connect's code flow with PKCE, through Authlib. Import this only when a sign-in needs it."""

import hmac
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.base_client.errors import MismatchingIssuerError
from authlib.integrations.requests_client import OAuth2Session
from joserfc.errors import JoseError

from llm_server.accounts.joining import Person
from llm_server.config import OidcConfig
from llm_server.errors import GatewayError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
METADATA_SECONDS = 600  # how long the provider's addresses and signing keys are remembered


class _Client(OAuth2Mixin[requests.Response], OpenIDMixin, BaseApp[requests.Response]):
    client_cls = OAuth2Session


def check_provider(oidc: OidcConfig) -> None:
    """That the client's secret is set, and that the provider gives its issuer's name and its keys."""
    with _explained():
        _client_for(oidc).fetch_jwk_set()


def authorization_url(oidc: OidcConfig, flow: str, redirect_uri: str) -> str:
    """`flow` is a random secret that only the person's browser keeps, until it comes back."""
    with _explained():
        started = _client_for(oidc).create_authorization_url(
            redirect_uri,
            state=_derived(flow, "state"),
            nonce=_derived(flow, "nonce"),
            code_verifier=_derived(flow, "verifier"),
        )
    return str(started["url"])


def person_for(oidc: OidcConfig, flow: str, redirect_uri: str, state: str, code: str) -> Person:
    """Exchange the code, and check the ID token's signature, issuer, audience, nonce and times."""
    if not flow or not hmac.compare_digest(state.encode(), _derived(flow, "state").encode()):
        message = (
            "This sign-in has expired, has been used, or was not started in this browser. Sign in again."
        )
        raise GatewayError(400, "sign_in_expired", message)
    with _explained():
        client = _client_for(oidc)
        token = client.fetch_access_token(redirect_uri, code=code, code_verifier=_derived(flow, "verifier"))
        claims: dict[str, Any] | None = client.parse_id_token(token, _derived(flow, "nonce"))
        if not claims or not isinstance(claims["sub"], str) or not claims["sub"]:
            raise _refused("it sent no ID token with a subject")
        uses_groups = oidc.allowed_groups or oidc.admin_groups or oidc.group_tiers or oidc.group_teams
        lacking = "email" not in claims or (uses_groups and _claim(claims, oidc.groups_claim) is None)
        # Some providers keep the ID token small, and tell the rest only when asked.
        if lacking and "userinfo_endpoint" in client.server_metadata:
            more = client.userinfo(token={**token, "userinfo": claims})
            if "email" in claims:  # an address and its mark of being verified must come from one place
                more.pop("email_verified", None)
            else:
                claims.pop("email_verified", None)
            claims = more | claims
    return _person(oidc, claims)


def _person(oidc: OidcConfig, claims: Mapping[str, Any]) -> Person:
    def text(name: str) -> str:
        return value if isinstance(value := claims.get(name), str) else ""

    verified = claims.get("email_verified", oidc.trust_email) in (True, "true")  # Cognito sends a string
    groups = _claim(claims, oidc.groups_claim)
    return Person(
        claims["sub"],
        text("email") if verified else "",
        text("preferred_username") or text("email") or text("name"),
        frozenset(
            each for each in (groups if isinstance(groups, list) else [groups]) if isinstance(each, str)
        ),
    )


def _claim(claims: Mapping[str, Any], path: str) -> object:
    """A claim's name may hold dots, as a URL does, so the whole name is tried before a nested one."""
    if path in claims:
        return claims[path]
    outer, _, rest = path.partition(".")
    return _claim(claims[outer], rest) if isinstance(claims.get(outer), dict) else None


def _derived(flow: str, purpose: str) -> str:
    """The state, nonce and verifier all come from one cookie, so starting a sign-in stores nothing."""
    return hmac.new(flow.encode(), purpose.encode(), "sha256").hexdigest()


def _client_for(oidc: OidcConfig) -> _Client:
    secret = os.environ.get(oidc.client_secret_env, "")
    if oidc.client_secret_env and not secret:
        raise _unavailable(f"the variable {oidc.client_secret_env} (auth.oidc.client_secret_env) is not set")
    return _client(
        oidc.issuer, oidc.client_id, secret, oidc.scopes, int(time.monotonic() // METADATA_SECONDS)
    )


@lru_cache(maxsize=1)
def _client(issuer: str, client_id: str, secret: str, scopes: tuple[str, ...], period: int) -> _Client:
    """A new `period` makes a new client, which asks for the provider's metadata again."""
    return _Client(
        FrameworkIntegration("oidc"),
        client_id=client_id,
        client_secret=secret or None,
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        issuer=issuer,
        client_kwargs={
            "scope": " ".join(scopes),
            "code_challenge_method": "S256",
            "default_timeout": TIMEOUT_SECONDS,
        },
    )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MismatchingIssuerError as error:
        raise _unavailable(
            f"auth.oidc.issuer: {error.description.partition(' If the provider')[0]}"
        ) from None
    except (AuthlibBaseError, JoseError) as error:
        raise _refused(
            ": ".join(str(each) for each in (error.error, error.description) if each)[:300]
        ) from None
    # The last three are how Authlib takes an answer that is not what the protocol asks for.
    except (requests.RequestException, ValueError, RuntimeError, AttributeError) as error:
        raise _unavailable(f"{type(error).__name__}: {error}") from None


def _refused(cause: str) -> GatewayError:
    message = f"The sign-in could not be confirmed with the provider ({cause}). Sign in again."
    return GatewayError(401, "sign_in_failed", message)


def _unavailable(cause: str) -> GatewayError:
    log.warning("the sign-in provider cannot be used: %r", cause[:500])
    message = "The sign-in provider cannot be used just now. Your keys still work. Try again later."
    return GatewayError(503, "provider_unavailable", message, detail=cause)
