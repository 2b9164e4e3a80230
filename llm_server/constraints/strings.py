"""The JSON strings that fit a schema's lengths, patterns and formats."""

import json
import math
import re
from functools import cache, lru_cache

from llm_server.constraints import charsets
from llm_server.constraints.charsets import ALL, WRITABLE, Ranges
from llm_server.constraints.forms import (
    ANYTHING,
    Anchor,
    Chars,
    Either,
    Exactly,
    Form,
    Repeat,
    Series,
    either,
    repeat,
    series,
    whole,
)
from llm_server.constraints.limits import Budget
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.schema import Schema

MAX_PATTERN_LENGTH = 2_000  # caps maxLength beside a pattern, where each character costs a state
MAX_FORMAT_LENGTH = 200  # the same cap for a format with a length limit

_YEAR = r"[1-9]\d{3}"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HOST = r"([a-z0-9]([a-z0-9-]{0,40}[a-z0-9])?\.){1,4}[a-z]{2,12}"
_PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}))?"
_IN_URL = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})"
_URL = rf"https?://(localhost|{_IPV4}|{_HOST}){_PORT}([/?]{_IN_URL}{{0,400}})?(#{_IN_URL}{{0,80}})?"
_UUID = r"[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
_CLOCK = r"T(\d{1,4}H(\d{1,4}M(\d{1,4}S)?)?|\d{1,4}M(\d{1,4}S)?|\d{1,4}S)"
_SPAN = r"(\d{1,3}Y(\d{1,3}M(\d{1,4}D)?)?|\d{1,3}M(\d{1,4}D)?|\d{1,4}D)"
# Each pattern covers a common, bounded subset of what the format's standard allows.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d{{1,3}}W|{_SPAN}({_CLOCK})?|{_CLOCK})",
    "email": rf"\w{{1,24}}([.+-]\w{{1,18}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": r"[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}",
    "uri": _URL,
    "uuid": _UUID % "[1-8]",
    **{f"uuid{version}": _UUID % version for version in "1345678"},  # pydantic's, as is the next
    "ipvanyaddress": _IPV4,
}
_ESCAPED = charsets.merged([(0, 0x1F), *charsets.of('"\\')])
_HEX = "[0-9a-fA-F]"
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_UNICODE_ESCAPE = rf"\\(/|u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{_PAIR}))"


def lengths(schemas: list[Schema], of: str) -> tuple[int, int | None]:
    lows = [schema.get(f"min{of}", 0) for schema in schemas]
    highs = [schema[f"max{of}"] for schema in schemas if f"max{of}" in schema]
    return max(lows, default=0), min(highs, default=None)


def searched(pattern: str, budget: Budget) -> Form:
    """A schema's pattern may match anywhere in the string."""
    form = read_pattern(pattern, budget, writing=True)
    if isinstance(form, Series) and (form.items[0], form.items[-1]) == (Anchor("start"), Anchor("end")):
        return form
    return series(ANYTHING, form, ANYTHING)


@lru_cache(maxsize=64)
def whole_format(name: str, low: int, high: int | None) -> Form | None:
    """The format, if all its texts have an allowed length. None has a character that JSON escapes."""
    form = read_pattern(FORMATS[name], Budget(), writing=True)
    shortest, longest = _extent(form)
    return form if low <= shortest and (high is None or longest <= high) else None


@cache
def endless_format(name: str) -> Form:
    """The format without its long repeat counts, which would multiply the states of a length limit."""
    pattern = re.sub(r"\{(\d),\d\d+\}", r"{\1,}", FORMATS[name].replace("){1,4}", ")+"))
    return read_pattern(pattern, Budget(), writing=True)


def _extent(form: Form) -> tuple[float, float]:
    """Lower and upper bounds on the length of the form's texts."""
    if isinstance(form, Series | Either):
        lows, highs = zip(*[_extent(item) for item in form.items] or [(0, 0)], strict=True)
        return (sum(lows), sum(highs)) if isinstance(form, Series) else (min(lows), max(highs))
    if isinstance(form, Repeat):
        shortest, longest = _extent(form.item)
        most = math.inf if form.high is None else min(form.high * longest, 1e18)
        return min(form.low * shortest, 1e18), most
    return (1, 1) if isinstance(form, Chars) else (0, 0)


def joined(forms: list[Form], low: int, high: int | None) -> Form:
    """The texts that match all of the forms and have a length in this range."""
    if high is not None and min([_extent(form)[1] for form in forms]) <= high:
        high = None
    if high is not None:
        high = min(high, max(low, MAX_PATTERN_LENGTH))
    if low or high is not None:
        forms = [*forms, repeat(Chars(ALL), low, high)]
    return series(*map(whole, forms[:-1]), forms[-1])


def spelled(ranges: Ranges) -> Form:
    """One of these characters as it stands inside a JSON string."""
    plain = charsets.common(ranges, charsets.inverse(_ESCAPED))
    special = [
        chr(point) for low, high in charsets.common(ranges, _ESCAPED) for point in range(low, high + 1)
    ]
    escapes = [json.dumps(character)[1:-1] for character in special]
    # Rare control characters are offered only where the pattern leaves nothing else.
    escapes = [escape for escape in escapes if len(escape) == 2 or not plain]
    return either([Chars(plain)] * bool(plain) + [Exactly(escape) for escape in escapes])


def any_character(budget: Budget) -> Form:
    """Any one character of a JSON string, plain or escaped, but never half of a surrogate pair."""
    return either([spelled(WRITABLE), read_pattern(_UNICODE_ESCAPE, budget, writing=True)])
