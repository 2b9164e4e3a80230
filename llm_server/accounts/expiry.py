"""When a key expires, as an operator types it or a spreadsheet saves it."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from llm_server.config import DAY

LAST_YEAR = 3000
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}
_NUMERIC_DATE = re.compile(r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})(?:[ T](\d{1,2}:\d\d(?::\d\d)?))?")


def read_expiry(text: str, now: float) -> int:
    """Unix time, which may be past; 0 is never. A ValueError says what is wrong with the text."""
    text = text.strip()
    if text.lower() == "never":
        return 0
    date = _NUMERIC_DATE.fullmatch(text)
    iso = _in_iso_form(date) if date else _with_month_name(text[:40]) or text
    try:
        if span := re.fullmatch(r"(\d+) ?([smhdw])", text.lower()):
            moment = datetime.fromtimestamp(now + int(span[1]) * _UNITS[span[2]], UTC)
        else:
            moment = datetime.fromisoformat(iso)
    except (ValueError, OverflowError, OSError):
        raise ValueError(
            f"{text[:40]!r} is not like 12h, 30d, 2030-01-31, 2030-01-31T18:00 or never."
        ) from None
    if moment.year > LAST_YEAR:
        raise ValueError(f"{text[:40]!r} is after the year {LAST_YEAR}.")
    return max(1, round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))


def _with_month_name(text: str) -> str | None:
    for form in ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"):
        with suppress(ValueError):
            return datetime.strptime(re.sub("[-,]", " ", text), form).isoformat()
    return None


def _in_iso_form(date: re.Match[str]) -> str:
    """A spreadsheet saves a date in its own country's order. Only dots tell that the day comes first."""
    first, separator, second, third, time = date.groups()
    if len(first) == 4:
        year, month, day = first, second, third
    elif len(third) != 4:
        raise ValueError(f"{date[0]!r} has no full year. Write it like 2030-01-31.")
    elif separator == "." or int(first) > 12 or int(first) == int(second):
        day, month, year = first, second, third
    elif int(second) > 12:
        month, day, year = first, second, third
    else:
        raise ValueError(f"{date[0]!r} could start with the day or the month. Write it like 2030-01-31.")
    clock = ":".join(part.zfill(2) for part in (time or "0:0").split(":"))
    return f"{year}-{month:0>2}-{day:0>2}T{clock}"
