"""The people behind a frontend's key: who a request's headers name, and the account that each one gets."""

import base64
import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct

from llm_server.accounts.account import MAX_NAME_CHARS, Account, indexed_email
from llm_server.config import AuthConfig

MAX_IDENTIFIER_CHARS = 320  # the longest e-mail address
CLOCK_SKEW_SECONDS = 60


class Person(Struct, frozen=True):
    """Whom a request names. Only a frontend's key is believed."""

    identifier: str = ""  # their address if it was sent, else their id
    problem: str = ""  # why not even a frontend's key is believed

    @property
    def email(self) -> str:
        mailbox, _, domain = self.identifier.rpartition("@")
        return self.identifier if mailbox and domain else ""


class _Claims(Struct):
    sub: str = ""
    email: str = ""


def person_in(environ: Mapping[str, str], auth: AuthConfig) -> Person | None:
    """It never raises, since bad headers are no fault in a key that is not a frontend's."""
    if token := environ.get("HTTP_X_OPENWEBUI_USER_JWT"):
        return _from_token(token, auth.frontend_jwt_secret_env)
    header = (
        environ.get("HTTP_X_OPENWEBUI_USER_EMAIL")
        or environ.get("HTTP_X_OPENWEBUI_USER_ID")
        or environ.get("HTTP_X_END_USER")
    )
    if not header:
        return None
    unsigned = "This server believes only a signed X-OpenWebUI-User-Jwt, and the request has none."
    text = header.encode("latin-1").decode(errors="backslashreplace")  # WSGI gives bytes as Latin-1
    return _person(text, unsigned if auth.frontend_jwt_secret_env else "")


def new_accounts(frontend: Account, person: Person, *, matched: bool) -> Iterator[Account]:
    """The account that a person gets on first sight, under one name after another until one is free.

    `matched`: their address names the same account wherever they come from, and so is all of its name.
    """
    name = person.identifier if matched else f"{frontend.name}/{person.identifier}"
    # Two first requests at once must try the same names, or each would make an account.
    steady = hashlib.sha256(name.encode()).hexdigest()[:8]
    suffixed = [f"{name[: MAX_NAME_CHARS - 9]}~{suffix}" for suffix in (steady, secrets.token_hex(4))]
    for each in [name] * (len(name) <= MAX_NAME_CHARS) + suffixed:
        yield Account(
            each,
            frontend.tier,
            frontend.models,
            team=frontend.team,
            email=person.email,
            frontend=frontend.name,
            person=person.identifier,
        )


def _from_token(token: str, secret_variable: str) -> Person:
    try:
        _, payload, _ = token.split(".")
        claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims)
    except (ValueError, RecursionError):
        return Person(problem="X-OpenWebUI-User-Jwt is not a JSON Web Token.")
    return _person(claims.email or claims.sub, secret_variable and _why_invalid(token, secret_variable))


def _why_invalid(token: str, secret_variable: str) -> str:
    # Imported here, since its cryptography costs every process memory and few servers need it.
    from joserfc import jwt
    from joserfc.errors import JoseError
    from joserfc.jwk import OctKey

    if not (secret := os.environ.get(secret_variable)):
        return (
            "X-OpenWebUI-User-Jwt cannot be checked: the variable in auth.frontend_jwt_secret_env is empty."
        )
    required = jwt.JWTClaimsRegistry(
        leeway=CLOCK_SKEW_SECONDS, exp={"essential": True}, iss={"essential": True, "value": "open-webui"}
    )
    try:
        required.validate(jwt.decode(token, OctKey.import_key(secret), ["HS256"]).claims)
    except JoseError as error:
        return f"X-OpenWebUI-User-Jwt is not valid: {error.error.replace('_', ' ')}."
    except (ValueError, TypeError, RecursionError):
        return "X-OpenWebUI-User-Jwt is not a JSON Web Token."
    return ""


def _person(identifier: str, problem: str) -> Person:
    identifier = identifier.strip()
    if not (0 < len(identifier) <= MAX_IDENTIFIER_CHARS and identifier.isprintable()):
        return Person(problem=f"A user's address or id has 1 to {MAX_IDENTIFIER_CHARS} printable characters.")
    return Person(indexed_email(identifier) if "@" in identifier else identifier, problem)
