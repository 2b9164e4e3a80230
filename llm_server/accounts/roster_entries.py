"""What one row of a roster asks for. A key's secret never appears in a message."""

import re
from collections.abc import Collection, Mapping

from msgspec import Struct

from llm_server.accounts.account import Account, check_name
from llm_server.accounts.choices import check_email, check_team, check_tier, model_names
from llm_server.accounts.expiry import read_expiry
from llm_server.accounts.keys import check_key_name, digest
from llm_server.config import Config
from llm_server.errors import invalid

_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
# Wrong keys are not rate limited, so a short one could be guessed.
_SECRET = re.compile(r"[!-~]{16,1000}")
_ALL_MODELS = {"*", "all-proxy-models", "all-team-models"}  # the last two are LiteLLM's
_YES, _NO = {"t", "true", "yes", "1"}, {"", "f", "false", "no", "0"}


class Entry(Struct, frozen=True):
    account: Account
    given: tuple[str, ...]  # the account's fields that the row fills in
    hashed: str  # the SHA-256 of the key that it brings, if it brings one
    hint: str
    label: str
    expires: int


def is_blocked(cells: Mapping[str, str]) -> bool:
    if (blocked := cells.get("blocked", "").lower()) not in _YES | _NO:
        raise invalid("'blocked' is neither true nor false.")
    return blocked in _YES


def entry_of(cells: Mapping[str, str], config: Config, teams: Collection[str], now: float) -> Entry:
    name = cells.get("name") or cells.get("email") or cells.get("label")
    if not name:
        raise invalid("It has no name and no address.")
    if not any(map(str.isalnum, name)):
        raise invalid(f"{name[:20]!r} has no letter or digit, so it is not taken for a name.")
    check_name(name)
    check_key_name(label := cells.get("label", ""))
    check_tier(tier := _in_known_case(cells.get("tier", "default"), config.tiers), config)
    if team := _in_known_case(cells.get("team", ""), teams):
        check_team(team, teams)
    if email := cells.get("email", ""):
        check_email(email)
    asked = re.findall(r'[^\s,;|{}\[\]"]+', cells.get("models", ""))  # braces: an array from PostgreSQL
    models = () if _ALL_MODELS.intersection(asked) else model_names(asked, config)
    hashed, hint = _key_in(cells)
    try:
        expires = read_expiry(cells.get("expires", "never"), now)
    except ValueError as error:
        raise invalid(f"The expiry {error}") from None
    if 0 < expires <= now and not hashed:
        raise invalid(f"The expiry {cells['expires']!r} is past.")
    given = tuple(field for field in ("tier", "team", "models", "email") if field in cells)
    return Entry(Account(name, tier, models, team=team, email=email), given, hashed, hint, label, expires)


def _in_known_case(name: str, known: Collection[str]) -> str:
    """Spreadsheets and phones capitalise what is typed."""
    alike = [] if name in known else [each for each in known if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def _key_in(cells: Mapping[str, str]) -> tuple[str, str]:
    """The SHA-256 of the row's key, and its last characters if they are known."""
    hashed, secret = cells.get("sha256", "").lower(), cells.get("secret") or cells.get("key")
    if hashed and not _SHA256.fullmatch(hashed):
        raise invalid("The SHA-256 is not 64 hex digits. A key itself goes in the column 'key'.")
    if not secret:
        abbreviated = re.fullmatch(r"sk-\.\.\.([!-~]{4})", cells.get("hint", ""))
        return hashed, abbreviated[1] if abbreviated else ""
    if "secret" not in cells and _SHA256.fullmatch(secret):
        raise invalid(
            "The key looks like a SHA-256. Head its column 'sha256', or 'secret' if it is the key itself."
        )
    if not _SECRET.fullmatch(secret):
        raise invalid("A key has 16 to 1,000 ASCII characters, and no space.")
    if hashed not in ("", digest(secret)):
        raise invalid("The SHA-256 is not that of the key.")
    return digest(secret), secret[-4:]
