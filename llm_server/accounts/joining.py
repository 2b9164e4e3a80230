"""Who may join or come back, and to which account: by a provider's word, an invitation or a sign-in link."""

import itertools
import secrets
import unicodedata

from msgspec import Struct, structs

from llm_server.accounts.callers import inactive
from llm_server.accounts.identities import Identities, Identity, identity_id
from llm_server.accounts.invitations import Invitations
from llm_server.accounts.keys import Account, Accounts
from llm_server.accounts.own_keys import renew_own_keys
from llm_server.accounts.sessions import Session
from llm_server.config import ANONYMOUS, Config, OidcConfig
from llm_server.errors import GatewayError, account_deleted, invalid
from llm_server.store.connection import Store
from llm_server.usage import audit

MAX_CHOSEN_NAME_CHARS = 80


class Person(Struct, frozen=True):
    """What a provider says of somebody who has signed in."""

    subject: str
    email: str = ""  # only if it is verified
    name: str = ""  # any other name for them, which they may have chosen themselves
    groups: frozenset[str] = frozenset()


class Joining:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._accounts = Accounts(store)
        self._identities = Identities(store)

    def by_provider(self, oidc: OidcConfig, person: Person) -> Session:
        id = identity_id(oidc.issuer, person.subject)
        if not _may_join(oidc, person):
            self._identities.end_sessions(id)
            message = "Neither your address nor your groups are admitted here. Ask the operator."
            message += "" if person.email else " The provider gave no verified address for you."
            raise GatewayError(403, "not_allowed", message)
        tier, team = _first_match(oidc.group_tiers, person), _first_match(oidc.group_teams, person)
        admin_groups = tuple(group for group in oidc.admin_groups if group in person.groups)
        known = self._identities.get(id)
        if known is None:
            newcomer = Account(
                "",
                tier or oidc.tier,
                team=team,
                state="pending" if oidc.approval and not admin_groups else "active",
                email=person.email,
            )
            known = self._first_sign_in(Identity(id, "", oidc.issuer), person, newcomer)
        # Only a change of groups moves an account, so what an operator has set by hand lasts until then.
        self._accounts.update(
            known.account,
            tier=(tier or oidc.tier) if tier != known.tier else None,
            team=team if team != known.team else None,
        )
        return self._sign_in(structs.replace(known, tier=tier, team=team, admin_groups=admin_groups))

    def by_invitation(self, secret: str, name: str) -> tuple[Session, str]:
        """Also returns the secret of the person's own sign-in link."""
        # Phones and Persian keyboards put in marks of direction and joining, which their users cannot see.
        name = " ".join("".join(char for char in name if unicodedata.category(char) != "Cf").split())
        if not (0 < len(name) <= MAX_CHOSEN_NAME_CHARS and name.isprintable()):
            raise invalid(f"A name has 1 to {MAX_CHOSEN_NAME_CHARS} printable characters.", "name")
        with Invitations(self._store, self._config).using(secret) as invitation:
            account = self._add_tagged(Account(name, invitation.tier, team=invitation.team))
        link, identity = self._identities.new_link(account.name, invitation.access_until)
        audit.record(self._store, account.name, "", "join", account.name, f"by {invitation.id}")
        return self._sign_in(identity), link

    def by_link(self, secret: str) -> Session:
        identity = self._identities.by_link(secret)
        if identity is None:
            message = "This sign-in link is not known. It has been replaced, or was not copied whole."
            raise GatewayError(401, "unknown_link", message)
        if not identity.is_valid(self._config, self._now()):
            raise GatewayError(403, "access_ended", "Your access has ended. Ask the operator.")
        return self._sign_in(identity)

    def _sign_in(self, identity: Identity) -> Session:
        account = self._accounts.account(identity.account)
        if account is None:
            raise account_deleted()
        if account.state == "suspended":
            raise inactive(account)
        identity = structs.replace(identity, signed_in=self._now())
        self._identities.save(identity)
        renew_own_keys(self._store, self._config, identity)
        return Session(account, identity)

    def _first_sign_in(self, identity: Identity, person: Person, newcomer: Account) -> Identity:
        matched = self._matched_account(identity.issuer, person.email)
        account = matched or self._add_newcomer(newcomer, person)
        identity = structs.replace(identity, account=account.name)
        if self._identities.add(identity):
            detail = "by signing in" + (", to an account with that address" if matched else "")
            detail += ", waits for approval" if account.state == "pending" else ""
            audit.record(self._store, account.name, "", "join", account.name, detail)
            return identity
        # The same person has just signed in elsewhere, and that sign-in came first.
        first = self._identities.get(identity.id)
        if first is None:
            raise account_deleted()
        if not matched and first.account != account.name:
            with self._accounts.deleting(account.name):
                self._identities.delete_all(account.name)
        return first

    def _matched_account(self, issuer: str, email: str) -> Account | None:
        account = self._accounts.by_email(email) if self._config.auth.matches_email(email) else None
        # An address that has passed to another person does not bring its earlier owner's account with it.
        if account and any(each.issuer == issuer for each in self._identities.of(account.name)):
            return None
        return account

    def _add_newcomer(self, account: Account, person: Person) -> Account:
        name = _fit_for_a_name(person.email or person.name or person.subject)
        if name == person.email and self._accounts.add(named := structs.replace(account, name=name)):
            return named
        return self._add_tagged(structs.replace(account, name=name))

    def _add_tagged(self, account: Account) -> Account:
        """A random tag keeps people from taking a name that the operator may later give a key to."""
        for attempt in itertools.count():
            tagged = structs.replace(account, name=f"{account.name}#{secrets.token_hex(2 + attempt // 3)}")
            if self._accounts.add(tagged):
                break
        return tagged

    def _now(self) -> int:
        return int(self._store.redis.time()[0])


def _may_join(oidc: OidcConfig, person: Person) -> bool:
    if not (oidc.allowed_domains or oidc.allowed_groups):
        return True
    mailbox, _, domain = person.email.rpartition("@")
    if mailbox and domain.isascii() and domain.lower() in map(str.lower, oidc.allowed_domains):
        return True
    return not person.groups.isdisjoint((*oidc.allowed_groups, *oidc.admin_groups))


def _first_match(by_group: dict[str, str], person: Person) -> str:
    return next((value for group, value in by_group.items() if group in person.groups), "")


def _fit_for_a_name(text: str) -> str:
    name = "".join(filter(str.isprintable, text[:MAX_CHOSEN_NAME_CHARS])).strip()
    return "person" if not name or name.startswith(ANONYMOUS) else name
