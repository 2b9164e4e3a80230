"""The ways in which a person signs in to an account: a provider's subject, or a secret sign-in link."""

import secrets

import msgspec
from msgspec import Struct

from llm_server.accounts.keys import Accounts, digest
from llm_server.config import Config
from llm_server.errors import not_found
from llm_server.store.connection import Store

ID_PREFIX = "id_"


class Identity(Struct, frozen=True):
    id: str  # a digest of the issuer and the subject, or of a link's secret
    account: str
    issuer: str = ""  # empty for a sign-in link
    signed_in: int = 0  # Unix time of the latest sign-in
    access_until: int = 0  # Unix time after which it is refused; 0 is never
    # What the person's groups gave them at the latest sign-in.
    tier: str = ""
    team: str = ""
    admin_groups: tuple[str, ...] = ()
    version: int = 1

    def is_valid(self, config: Config, now: float) -> bool:
        if self.issuer:
            return config.auth.oidc is not None and config.auth.oidc.issuer == self.issuer
        return not 0 < self.access_until <= now

    def is_admin(self, config: Config) -> bool:
        """Checked against today's settings, so a group that is taken out of them loses its rights at once."""
        oidc = config.auth.oidc
        return oidc is not None and any(group in oidc.admin_groups for group in self.admin_groups)


_decode = msgspec.json.Decoder(Identity).decode


def identity_id(issuer: str, subject: str) -> str:
    return ID_PREFIX + digest(f"{issuer}\n{subject}")[:32]


def link_path(secret: str) -> str:
    """Secrets go in a URL's fragment, which reaches no server's or proxy's log."""
    return f"account#link={secret}"


class Identities:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._redis = store.redis
        self._names = store.names

    def get(self, id: str) -> Identity | None:
        stored = self._redis.get(self._names.identity + id)
        return _decode(stored) if stored else None

    def by_link(self, secret: str) -> Identity | None:
        return self.get(identity_id("", secret))

    def of(self, account: str) -> list[Identity]:
        found = (self.get(id.decode()) for id in self._listed(account))
        return [identity for identity in found if identity and identity.account == account]

    def add(self, identity: Identity) -> bool:
        """Returns False if the identity belongs to an account already."""
        with self._redis.pipeline() as pipe:
            pipe.set(self._names.identity + identity.id, msgspec.json.encode(identity), nx=True)
            pipe.sadd(self._names.account_identities + identity.account, identity.id)
            return bool(pipe.execute()[0])

    def save(self, identity: Identity) -> None:
        """One that has been deleted meanwhile does not come back."""
        self._redis.set(self._names.identity + identity.id, msgspec.json.encode(identity), xx=True)

    def new_link(self, account: str, access_until: int | None = None) -> tuple[str, Identity]:
        """Replace the account's sign-in link. Its `access_until` stays, unless another is given."""
        if Accounts(self._store).account(account) is None:
            raise not_found(f"The account {account[:100]!r}", "name")
        earlier = [identity for identity in self.of(account) if not identity.issuer]
        if access_until is None:
            access_until = earlier[0].access_until if earlier else 0
        secret = secrets.token_urlsafe(24)
        link = Identity(identity_id("", secret), account, access_until=access_until)
        self.add(link)
        for identity in earlier:
            self._delete(identity)
        return secret, link

    def end_sessions(self, id: str) -> None:
        self._redis.delete(self._names.session + id)

    def delete_all(self, account: str) -> None:
        for identity in self.of(account):
            self._delete(identity)
        self._redis.delete(self._names.account_identities + account)

    def _listed(self, account: str) -> list[bytes]:
        return sorted(self._redis.smembers(self._names.account_identities + account))

    def _delete(self, identity: Identity) -> None:
        self._redis.delete(self._names.identity + identity.id, self._names.session + identity.id)
        self._redis.srem(self._names.account_identities + identity.account, identity.id)
