"""Checking the tier, models, team and address that an operator gives an account."""

import re
from collections.abc import Collection, Sequence

from llm_server.config import Config
from llm_server.errors import invalid

_MOST_LISTED = 20
_EMAIL = re.compile(r"[^\s@<>,;]{1,64}@[^\s@<>,;]{1,255}")


def check_tier(tier: str, config: Config) -> None:
    if tier not in config.tiers:
        raise invalid(f"There is no tier {tier[:100]!r}. The settings have: {_listed(config.tiers)}.", "tier")


def check_team(team: str, teams: Collection[str]) -> None:
    if team not in teams:
        advice = f"The teams are: {_listed(teams)}" if teams else "Create it first"
        raise invalid(f"There is no team {team[:100]!r}. {advice}.", "team")


def check_email(address: str) -> None:
    if not (_EMAIL.fullmatch(address) and address.isprintable()):
        raise invalid(f"{address[:100]!r} is not an address like ann@example.org.", "email")


def model_names(asked: Sequence[str], config: Config) -> tuple[str, ...]:
    """The models that these names and aliases stand for."""
    known = {
        each: name for name, model in config.models.items() for each in (name, *model.aliases) if each != "*"
    }
    for name in asked:
        if name not in known:
            listing = _listed(config.models) or "none; give --config, or run this while serve is running"
            raise invalid(f"There is no model {name[:200]!r}. The settings have: {listing}.", "models")
    return tuple(dict.fromkeys(known[name] for name in asked))


def _listed(names: Collection[str]) -> str:
    return ", ".join([*list(names)[:_MOST_LISTED], *["…"] * (len(names) > _MOST_LISTED)])
