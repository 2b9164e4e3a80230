"""Who is calling, and the limit on their requests: one step in Redis."""

import msgspec
from msgspec import Struct

from llm_server.accounts.account import decode_account
from llm_server.accounts.keys import Account, Accounts, KeyRecord, digest
from llm_server.accounts.people import Person, new_accounts
from llm_server.accounts.teams import Team, Teams, decode_team
from llm_server.config import ANONYMOUS, Config, TierConfig
from llm_server.errors import GatewayError, account_deleted
from llm_server.store.connection import Store
from llm_server.store.memory import check_memory
from llm_server.store.scripts import Blob, Script

_decode_key = msgspec.json.Decoder(KeyRecord).decode


class Caller(Struct):
    account: Account  # for a caller without a key, one named after its address
    tier: TierConfig
    key: KeyRecord | None = None
    request_debt: float = 0  # how much of each limit for a minute is in use
    token_debt: int = 0
    over_limit: bool = False
    team: Team | None = None
    user: str = ""  # whom the headers name, if the key is not a frontend's; it counts as the field `user`

    @property
    def anonymous(self) -> bool:
        return self.account.name.startswith(ANONYMOUS)

    @property
    def next_request_seconds(self) -> float:
        limit = self.tier.requests_per_minute
        return max(0.0, (self.request_debt + 1 - limit) * 60 / limit) if limit else 0.0

    def check_limit(self) -> None:
        if self.over_limit:
            message = f"Rate limit reached: requests_per_minute is {self.tier.requests_per_minute}."
            raise GatewayError(429, "rate_limit_exceeded", message, retry_after=self.next_request_seconds)


def inactive(account: Account) -> GatewayError:
    if account.state == "pending":
        return GatewayError(403, "account_pending", "This account is waiting for an operator's approval.")
    return GatewayError(403, "account_suspended", "This account is suspended. Ask the operator.")


class _Authenticated(Struct):
    key: Blob | None = None  # its KeyRecord, Account and Team, as stored
    account: Blob | None = None
    team: Blob | None = None
    newcomer: bool = False  # the frontend's person has no account yet, so `account` is the frontend's
    expired: bool = False
    over_limit: bool = False
    request_debt: float = 0
    token_debt: int = 0


_AUTHENTICATE = Script("accounts/lua/authenticate.lua", _Authenticated)


class Callers:
    """`count` says whether the request counts against the limit on requests."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._rates = {
            name: {"requests": tier.requests_per_minute or 0, "tokens": tier.tokens_per_minute or 0}
            for name, tier in config.tiers.items()
        }

    def by_key(self, secret: str, *, count: bool, person: Person | None = None) -> Caller:
        """With a frontend's key and a `person`, the caller is that person's account, under that key."""
        account, key, found = self._look_up(secret, count, person)
        if person and key.frontend:
            if person.problem:
                raise GatewayError(401, "invalid_user", person.problem)
            if found.newcomer:
                account, key, found = self._add_person(account, person, secret, count)
            if not account.frontend and account.name != key.account:
                account = Accounts(self._store).note_frontend(account.name, key.account)
        return self._caller(account, key, found)

    def by_address(self, address: str, *, count: bool) -> Caller:
        if not self._config.auth.anonymous_tier:
            message = "An API key is required. Send it as 'Authorization: Bearer KEY'."
            raise GatewayError(401, "missing_api_key", message)
        return self.without_key(
            Account(f"{ANONYMOUS} {address}", self._config.auth.anonymous_tier), count=count
        )

    def without_key(self, account: Account, *, count: bool) -> Caller:
        """For a caller who is known by an address, or by a session on /account."""
        found = self._store.call(
            _AUTHENTICATE,
            account=account.name,
            tier=account.tier,
            team=account.team,
            rates=self._rates,
            count=count,
        )
        return self._caller(account, None, found)

    def by_account(self, name: str) -> Caller:
        """For work that goes on after its request has been answered."""
        account = Accounts(self._store).account(name)
        if account is None:
            raise account_deleted()
        team = Teams(self._store).get(account.team) if account.team else None
        return Caller(account, self._tier(account), team=team)

    def _look_up(
        self, secret: str, count: bool, person: Person | None
    ) -> tuple[Account, KeyRecord, _Authenticated]:
        believed = person.identifier if person and not person.problem else None
        found = self._store.call(
            _AUTHENTICATE,
            digest=digest(secret),
            rates=self._rates,
            count=count,
            person=believed,
            matched=believed and self._config.auth.matches_email(believed),
        )
        if found.expired:
            raise GatewayError(401, "invalid_api_key", "The API key has expired.")
        if not (found.key and found.account):
            raise GatewayError(401, "invalid_api_key", "The API key is wrong, or has been revoked.")
        return decode_account(found.account), _decode_key(found.key), found

    def _add_person(
        self, frontend: Account, person: Person, secret: str, count: bool
    ) -> tuple[Account, KeyRecord, _Authenticated]:
        auth = self._config.auth
        check_memory(self._store)
        for candidate in new_accounts(frontend, person, matched=auth.matches_email(person.identifier)):
            Accounts(self._store).add(candidate, max_people=auth.max_frontend_accounts)
            account, key, found = self._look_up(secret, count, person)  # another request may have added it
            if not found.newcomer:
                return account, key, found
        raise account_deleted()

    def _caller(self, account: Account, key: KeyRecord | None, found: _Authenticated) -> Caller:
        team = decode_team(found.team) if found.team else None
        return Caller(
            account, self._tier(account), key, found.request_debt, found.token_debt, found.over_limit, team
        )

    def _tier(self, account: Account) -> TierConfig:
        if account.state != "active":
            raise inactive(account)
        # Falling back to another tier could lift an account's limits without anybody noticing.
        if account.tier not in self._config.tiers:
            message = f"This account's tier, {account.tier!r}, is no longer offered. Ask the operator."
            raise GatewayError(403, "unknown_tier", message)
        return self._config.tiers[account.tier]
