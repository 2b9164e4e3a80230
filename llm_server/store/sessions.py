"""Who is signed in to the admin pages. A session is good only while the key that opened it is."""

import secrets

import msgspec

from llm_server.errors import GatewayError
from llm_server.store.accounts import Accounts, KeyRecord, digest
from llm_server.store.connection import Store

SESSION_SECONDS = 12 * 3600
SESSIONS_PER_KEY = 50
ATTEMPTS = 10  # failed ones, from one address
ATTEMPT_SECONDS = 300


def admin_key(store: Store, secret: str) -> KeyRecord:
    """The tier is not looked at, so that an operator whose own tier has gone can still put that right."""
    stored = store.redis.get(store.names.key + digest(secret))
    key = msgspec.json.decode(stored, type=KeyRecord) if stored else None
    if key is None or key.expired(store.redis.time()[0]):
        raise GatewayError(401, "invalid_api_key", "The key is wrong, has expired or has been revoked.")
    if key.role == "user":
        message = "This is not an admin key. Make one with 'llm-server keys create NAME --admin'."
        raise GatewayError(403, "not_an_admin_key", message)
    return key


def sign_in(store: Store, secret: str, address: str) -> tuple[str, KeyRecord]:
    """Returns the session's token. Only its SHA-256 is stored."""
    if wait_ms := store.run("count_sign_in", digest(address), ATTEMPTS, ATTEMPT_SECONDS * 1000):
        message = f"Too many failed attempts to sign in. Try again in {wait_ms // 1000 + 1} seconds."
        raise GatewayError(429, "too_many_attempts", message, retry_after=wait_ms / 1000)
    key = admin_key(store, secret)
    token = f"{key.id}.{secrets.token_hex(24)}"
    store.run(
        "open_session", digest(address), key.id, digest(token), SESSION_SECONDS * 1000, SESSIONS_PER_KEY
    )
    return token, key


def session_key(store: Store, token: str) -> KeyRecord | None:
    key_id = token.partition(".")[0]
    with store.redis.pipeline(transaction=False) as pipe:
        (now, _), ends = pipe.time().zscore(store.names.session + key_id, digest(token)).execute()
    key = Accounts(store).key(key_id) if ends and ends > now * 1000 else None
    return None if key is None or key.expired(now) else key


def sign_out(store: Store, token: str) -> None:
    store.redis.zrem(store.names.session + token.partition(".")[0], digest(token))
