"""Who is signed in to the admin and account pages.

A session is held by a key or by an identity, and ends as soon as its holder is no longer valid.
"""

import secrets

import msgspec
from msgspec import Struct

from llm_server.accounts.callers import inactive
from llm_server.accounts.identities import ID_PREFIX, Identities, Identity
from llm_server.accounts.keys import Account, Accounts, KeyRecord, digest
from llm_server.config import Config
from llm_server.errors import GatewayError
from llm_server.store.connection import Store
from llm_server.store.scripts import Script

SESSION_SECONDS = 12 * 3600
SESSIONS_PER_HOLDER = 50
ATTEMPTS = 10  # failed ones on the admin pages, from one address
ATTEMPT_SECONDS = 300


class Session(Struct, frozen=True):
    account: Account
    holder: KeyRecord | Identity

    def admin_key(self, config: Config) -> KeyRecord | None:
        """The key that opens the admin pages, if they are open to this session. For a person, a stand-in."""
        holder = self.holder
        if self.account.state != "active":
            return None
        if isinstance(holder, KeyRecord):
            return None if holder.role == "user" else holder
        return KeyRecord(holder.id, holder.account, "admin", "", 0, 0) if holder.is_admin(config) else None


class _Throttle(Struct):
    retry_after_ms: int


_COUNT_SIGN_IN = Script("accounts/lua/count_sign_in.lua", _Throttle)
_OPEN_SESSION = Script("accounts/lua/open_session.lua", type(None))


def by_key(store: Store, secret: str) -> Session:
    """The tier is not checked, so that an operator whose tier was removed can still sign in to fix it."""
    stored = store.redis.get(store.names.key + digest(secret))
    key = msgspec.json.decode(stored, type=KeyRecord) if stored else None
    account = Accounts(store).account(key.account) if key else None
    if key is None or account is None or key.expired(store.redis.time()[0]):
        raise GatewayError(401, "invalid_api_key", "The key is wrong, has expired or has been revoked.")
    return Session(account, key)


def admin_key(store: Store, config: Config, secret: str) -> KeyRecord:
    session = by_key(store, secret)
    if key := session.admin_key(config):
        return key
    if session.account.state != "active":
        raise inactive(session.account)
    message = "This is not an admin key. Make one with 'llm-server keys create NAME --admin'."
    raise GatewayError(403, "not_an_admin_key", message)


def sign_in_admin(store: Store, config: Config, secret: str, address: str) -> tuple[str, KeyRecord]:
    """Returns the session's token."""
    throttle = store.call(
        _COUNT_SIGN_IN,
        address_digest=digest(address),
        max_attempts=ATTEMPTS,
        window_ms=ATTEMPT_SECONDS * 1000,
    )
    if wait_ms := throttle.retry_after_ms:
        message = f"Too many failed attempts to sign in. Try again in {wait_ms // 1000 + 1} seconds."
        raise GatewayError(429, "too_many_attempts", message, retry_after=wait_ms / 1000)
    key = admin_key(store, config, secret)
    return open_session(store, key, counted_for=address), key


def open_session(store: Store, holder: KeyRecord | Identity, counted_for: str = "") -> str:
    """Returns the session's token. Only its SHA-256 is stored."""
    token = f"{holder.id}.{secrets.token_hex(24)}"
    store.call(
        _OPEN_SESSION,
        address_digest=digest(counted_for) if counted_for else None,
        holder=holder.id,
        token_digest=digest(token),
        ttl_ms=SESSION_SECONDS * 1000,
        max_sessions=SESSIONS_PER_HOLDER,
    )
    return token


def by_token(store: Store, config: Config, token: str) -> Session | None:
    holder_id = token.partition(".")[0]
    with store.redis.pipeline(transaction=False) as pipe:
        (now, _), ends = pipe.time().zscore(store.names.session + holder_id, digest(token)).execute()
    if not ends or ends <= now * 1000:
        return None
    holder: KeyRecord | Identity | None
    if holder_id.startswith(ID_PREFIX):
        identity = Identities(store).get(holder_id)
        holder = identity if identity and identity.is_valid(config, now) else None
    else:
        key = Accounts(store).key(holder_id)
        holder = key if key and not key.expired(now) else None
    account = Accounts(store).account(holder.account) if holder else None
    return Session(account, holder) if account and holder else None


def sign_out(store: Store, token: str) -> None:
    store.redis.zrem(store.names.session + token.partition(".")[0], digest(token))
