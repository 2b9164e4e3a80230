"""Who is calling, and the limit on their requests: one step in Redis."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, structs

from llm_server.config import Config, TierConfig
from llm_server.errors import GatewayError, account_deleted
from llm_server.store.accounts import ANONYMOUS, Account, Accounts, KeyRecord, digest
from llm_server.store.connection import Store

MOST_REGULARS = 2048

_decode_key = msgspec.json.Decoder(KeyRecord).decode
_decode_account = msgspec.json.Decoder(Account).decode


class Presumption(NamedTuple):
    """What was true of a key when it was last seen. admit.lua checks it, and counts the request."""

    digest: str
    key: bytes  # its KeyRecord and Account, as stored
    account: bytes
    expires: int
    requests_per_minute: int


class WrongPresumptionError(Exception):
    """The key or its account has changed, or it is at its limit. The request has not been counted."""


class Caller(Struct):
    account: Account  # for a caller without a key, one named after its address
    tier: TierConfig
    key: KeyRecord | None = None
    request_debt: float = 0  # how much of each limit for a minute is in use
    token_debt: int = 0
    over_limit: bool = False
    presumption: Presumption | None = None  # until Redis has been asked about it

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


class KnownHit(NamedTuple):
    """What a request came to when it was last a cache hit. enter.lua checks that it still does."""

    entry: str
    events: bytes
    model: str
    account: bytes  # its Account, as stored


class Callers:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._regulars: dict[str, Caller] = {}  # by digest, the least recently checked first
        self._rates = msgspec.json.encode(
            {
                name: (tier.requests_per_minute or 0, tier.tokens_per_minute or 0)
                for name, tier in config.tiers.items()
            }
        )

    def by_key(self, secret: str, *, count: bool) -> Caller:
        self._regulars.pop(hashed := digest(secret), None)
        row = self._store.run("enter", hashed, "", "", self._rates, int(count))
        caller = self._holder(row)
        assert caller.key
        seen = Presumption(hashed, row[0], row[1], caller.key.expires, caller.tier.requests_per_minute or 0)
        self._regulars[hashed] = structs.replace(caller, presumption=seen, over_limit=False)
        if len(self._regulars) > MOST_REGULARS:
            del self._regulars[next(iter(self._regulars))]
        return caller

    def presume(self, secret: str) -> Caller | None:
        """The caller as it last was, with no round trip, for as many requests as its limit then had room."""
        regular = self._regulars.get(digest(secret))
        if regular is None or regular.next_request_seconds:
            return None
        regular.request_debt += 1
        return structs.replace(regular)

    def with_hit(self, secret: str, request: str, hit: KnownHit) -> tuple[Caller, bool]:
        """Count a request. If the caller may still have the same hit, that ends it."""
        row = self._store.run("enter", digest(secret), "", "", self._rates, 1, request, *hit)
        return self._holder(row), bool(row[6])

    def by_address(self, address: str, *, count: bool) -> Caller:
        if not self._config.auth.anonymous_tier:
            message = "An API key is required. Send it as 'Authorization: Bearer KEY'."
            raise GatewayError(401, "missing_api_key", message)
        account = Account(f"{ANONYMOUS} {address}", self._config.auth.anonymous_tier)
        row = self._store.run("enter", "", account.name, account.tier, self._rates, int(count))
        return Caller(account, self._tier(account), None, float(row[4]), row[5], not row[3])

    def by_account(self, name: str) -> Caller:
        """For work that goes on after its request has been answered."""
        account = Accounts(self._store).account(name)
        if account is None:
            raise account_deleted()
        return Caller(account, self._tier(account))

    def _holder(self, row: Any) -> Caller:
        if row is None:
            raise GatewayError(401, "invalid_api_key", "The API key is wrong, or has been revoked.")
        key, account = _decode_key(row[0]), _decode_account(row[1])
        if key.expired(row[2] / 1000):
            raise GatewayError(401, "invalid_api_key", "The API key has expired.")
        return Caller(account, self._tier(account), key, float(row[4]), row[5], not row[3])

    def _tier(self, account: Account) -> TierConfig:
        # Falling back to another tier could lift an account's limits without anybody noticing.
        if account.tier not in self._config.tiers:
            message = f"This account's tier, {account.tier!r}, is no longer offered. Ask the operator."
            raise GatewayError(403, "unknown_tier", message)
        return self._config.tiers[account.tier]
