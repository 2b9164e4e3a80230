"""Invitation links. A link's secret is shown once; an invitation's id is a digest of it."""

import builtins
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from llm_server.accounts.choices import check_team, check_tier
from llm_server.accounts.keys import digest
from llm_server.accounts.teams import Teams
from llm_server.config import DAY, Config
from llm_server.errors import GatewayError, invalid, not_found
from llm_server.store.connection import Store
from llm_server.store.scripts import Script

MAX_USES = 100_000
MAX_NOTE_CHARS = 200
LISTED_AFTER_EXPIRY = 30 * DAY


class Invitation(Struct, frozen=True):
    id: str
    tier: str
    team: str
    uses: int  # how many people may join by it
    created: int  # Unix time, as are the next two
    expires: int
    access_until: int  # when those who joined by it lose access; 0 is never
    note: str
    version: int = 1

    def as_json(self, used: int) -> dict[str, object]:
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if name != "version"}
        return fields | {"used": used, "access_until": self.access_until or None}


class _Counted(Struct):
    counted: bool


_COUNT_USE = Script("accounts/lua/count_invitation_use.lua", _Counted)
_decode = msgspec.json.Decoder(Invitation).decode


def invitation_path(secret: str) -> str:
    return f"account#invite={secret}"


class Invitations:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._redis = store.redis
        self._names = store.names

    def create(
        self, *, uses: int, expires: int, tier: str, team: str = "", access_until: int = 0, note: str = ""
    ) -> tuple[str, Invitation]:
        """Returns the link's secret and what is stored of it."""
        check_tier(tier, self._config)
        if team:
            check_team(team, [each.name for each in Teams(self._store).list()])
        if not expires:
            raise invalid("An invitation must expire. Give it a span or a date.", "expires")
        if not 1 <= uses <= MAX_USES:
            raise invalid(f"An invitation has 1 to {MAX_USES} uses.", "uses")
        if len(note) > MAX_NOTE_CHARS or not note.isprintable():
            raise invalid(f"A note has up to {MAX_NOTE_CHARS} printable characters.", "note")
        secret, now = secrets.token_urlsafe(24), self._now()
        expires = min(expires, access_until or expires)
        invitation = Invitation(_id_of(secret), tier, team, uses, now, expires, access_until, note)
        self._redis.hset(self._names.invitations, invitation.id, msgspec.json.encode(invitation))
        for old, _ in self.list():
            if old.expires < now - LISTED_AFTER_EXPIRY:
                self._delete(old.id)
        return secret, invitation

    def list(self) -> builtins.list[tuple[Invitation, int]]:
        """Each with the number who have joined by it, newest first."""
        used = self._redis.hgetall(self._names.invitation_uses)
        found = sorted(
            map(_decode, self._redis.hvals(self._names.invitations)), key=lambda i: (-i.created, i.id)
        )
        return [(each, int(used.get(each.id.encode(), 0))) for each in found]

    def revoke(self, id: str) -> Invitation:
        """Those who have joined keep their accounts."""
        stored = self._redis.hget(self._names.invitations, id)
        if not stored:
            raise not_found("An invitation with this id")
        self._delete(id)
        return _decode(stored)

    def usable(self, secret: str) -> Invitation:
        """The invitation behind a link. If nobody can join by it, the error says why."""
        stored = self._redis.hget(self._names.invitations, _id_of(secret))
        if not stored:
            message = "This invitation is not known. It has been revoked, or the link was not copied whole."
            raise GatewayError(404, "unknown_invitation", message)
        invitation = _decode(stored)
        if invitation.expires <= self._now():
            raise GatewayError(410, "invitation_expired", "This invitation has expired. Ask for a new one.")
        if int(self._redis.hget(self._names.invitation_uses, invitation.id) or 0) >= invitation.uses:
            raise _used_up()
        if invitation.tier not in self._config.tiers:
            message = f"This invitation's tier, {invitation.tier!r}, is no longer offered. Ask for a new one."
            raise GatewayError(403, "unknown_tier", message)
        # Else they would join outside the team's share and budget.
        if invitation.team and Teams(self._store).get(invitation.team) is None:
            message = f"This invitation's team, {invitation.team!r}, has been deleted. Ask for a new one."
            raise GatewayError(403, "unknown_team", message)
        return invitation

    @contextmanager
    def using(self, secret: str) -> Iterator[Invitation]:
        """Take one of the invitation's uses, and give it back if the block is refused."""
        invitation = self.usable(secret)
        if not self._store.call(_COUNT_USE, id=invitation.id, change=1).counted:
            raise _used_up()
        try:
            yield invitation
        except GatewayError:
            self._store.call(_COUNT_USE, id=invitation.id, change=-1)
            raise

    def _delete(self, id: str) -> None:
        self._redis.hdel(self._names.invitations, id)
        self._redis.hdel(self._names.invitation_uses, id)

    def _now(self) -> int:
        return int(self._redis.time()[0])


def _id_of(secret: str) -> str:
    return f"inv_{digest(secret)[:24]}"


def _used_up() -> GatewayError:
    return GatewayError(410, "invitation_used_up", "This invitation has no places left. Ask for a new one.")
