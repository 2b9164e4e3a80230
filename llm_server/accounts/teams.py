"""Teams: accounts that share one weight and, if it has one, one budget of tokens."""

import builtins
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from llm_server.accounts.account import MAX_NAME_CHARS, AccountRecords, check_name
from llm_server.cache.shares import Shares
from llm_server.errors import GatewayError, invalid, not_found
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script

Period = Literal["day", "month"]  # by the calendar, in UTC
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000  # as for a tier
MAX_BUDGET = 10**13  # Lua's JSON keeps 14 digits


class Team(Struct, frozen=True):
    name: str
    weight: float = 1
    budget: int = 0  # tokens in each period; 0 is no limit
    period: Period = "month"
    version: int = 1


class TeamListing(Struct, frozen=True):
    name: str
    weight: float
    budget: int
    period: Period
    members: int
    used: int  # tokens in its present period, with what running requests have reserved
    renews: int  # Unix time


class _Listed(Struct):
    teams: tuple[TeamListing, ...] = ()


class _Changed(Struct):
    team: Blob | None = None


_LIST = Script("accounts/lua/list_teams.lua", _Listed)
_CHANGE = Script("accounts/lua/change_team.lua", _Changed)
decode_team = msgspec.json.Decoder(Team).decode


class Teams:
    """An account may name a team that does not exist. It then stands alone, as if it had none."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._redis = store.redis
        self._names = store.names

    def get(self, name: str) -> Team | None:
        stored = self._redis.hget(self._names.teams, name)
        return decode_team(stored) if stored else None

    def require(self, name: str) -> Team:
        if (team := self.get(name)) is None:
            raise _no_team(name)
        return team

    def list(self) -> builtins.list[Team]:
        return sorted(map(decode_team, self._redis.hvals(self._names.teams)), key=lambda team: team.name)

    def members(self, name: str) -> builtins.list[str]:
        return [member.decode() for member in self._redis.zrange(self._names.team_members + name, 0, -1)]

    def listings(self, teams: Sequence[Team]) -> tuple[TeamListing, ...]:
        return self._store.call(_LIST, teams=teams).teams

    def add(self, team: Team) -> bool:
        """Returns False, and changes nothing, if the name is taken."""
        check_name(team.name)
        _check_amounts(team.weight, team.budget)
        return bool(self._redis.hsetnx(self._names.teams, team.name, msgspec.json.encode(team)))

    def update(
        self,
        name: str,
        *,
        weight: float | None = None,
        budget: int | None = None,
        period: Period | None = None,
    ) -> Team:
        """Change the fields that are given, and no other."""
        _check_amounts(weight, budget)
        given = {"weight": weight, "budget": budget, "period": period}
        changes = {field: value for field, value in given.items() if value is not None}
        if (changed := self._store.call(_CHANGE, name=name, changes=changes).team) is None:
            raise _no_team(name)
        return decode_team(changed)

    def delete(self, name: str) -> int:
        """Its accounts stay, with no team. Returns how many there were. If it is cut short, call it again."""
        self.require(name)
        accounts, members = AccountRecords(self._store), self.members(name)
        for member in members:
            with suppress(GatewayError):  # deleted meanwhile
                accounts.update(member, team="")
        self._redis.delete(self._names.team_tokens + name)
        Shares(self._store).remove_team(name)
        self._redis.hdel(self._names.teams, name)
        return len(members)


def _no_team(name: str) -> GatewayError:
    return not_found(f"The team {name[:MAX_NAME_CHARS]!r}", "name")


def _check_amounts(weight: float | None, budget: int | None) -> None:
    if weight is not None and not MIN_WEIGHT <= weight <= MAX_WEIGHT:
        raise invalid(f"A weight is from {MIN_WEIGHT} to {MAX_WEIGHT}.", "weight")
    if budget is not None and not 0 <= budget <= MAX_BUDGET:
        raise invalid(f"A budget is from 1 to {MAX_BUDGET:,} tokens, or 0 for none.", "budget")
