"""The numerals that lie within a schema's bounds, as a pattern."""

import math
from decimal import Decimal
from fractions import Fraction

from llm_server.constraints.limits import Unsupported
from llm_server.constraints.schema import BOUNDS, Schema

_DIGITS = 19  # before the point: any 64-bit integer, yet a model that rambles comes to an end
_PLACES = 15
_MAX_DIGITS = 60
_MAX_LISTED = 1_000
_KEYWORDS = (*BOUNDS, "multipleOf")


def number_pattern(schemas: list[Schema], *, integer: bool) -> str:
    limits = {key: [schema[key] for schema in schemas if key in schema] for key in _KEYWORDS}
    if not integer and not any(limits.values()):
        return rf"-?(0|[1-9]\d{{0,{_DIGITS - 1}}})(\.\d{{1,{_PLACES}}})?([eE][+-]?\d\d?)?"
    # From here on, numbers are counted in units of the last place that may be written.
    steps = [Decimal(str(step)) for step in limits["multipleOf"] + [1] * integer]
    given = [Decimal(str(bound)) for key in _KEYWORDS for bound in limits[key]]
    places = max(map(_places, steps)) if steps else max(_PLACES, *[_places(bound) for bound in given])
    places = min(places, _MAX_DIGITS)
    unit = 10**places
    step = math.lcm(*[(Fraction(step) * unit).numerator for step in steps])
    if integer:
        places, unit, step = 0, 1, step // unit
    lows = limits["minimum"] + [_past(bound, 1, integer) for bound in limits["exclusiveMinimum"]]
    highs = limits["maximum"] + [_past(bound, -1, integer) for bound in limits["exclusiveMaximum"]]
    low = max([math.ceil(Fraction(str(bound)) * unit) for bound in lows], default=None)
    high = min([math.floor(Fraction(str(bound)) * unit) for bound in highs], default=None)
    digits = max(_DIGITS, *[len(str(max(least, 0) // unit)) + 1 for least in (low or 0, -(high or 0))])
    if digits > _MAX_DIGITS:
        raise Unsupported(f"its bounds need numbers of more than {_MAX_DIGITS} digits")
    largest = 10**digits * unit - 1
    low = -largest if low is None else max(low, -largest)
    high = largest if high is None else min(high, largest)
    if step > 1 and (high - low) // step < _MAX_LISTED:
        values = range(-(-low // step) * step, high + 1, step)
        return "|".join([_numeral(value, places).replace(".", r"\.") for value in values]) or "(?!)"
    shape = _multiples(step, places, digits)
    options = [_between(max(low, 0), high, largest, places) + shape] if high >= max(low, 0) else []
    if low <= min(high, -1):
        options.append("-" + _between(max(-high, 1), -low, largest, places) + shape)
    return "|".join(options) or "(?!)"


def _places(number: Decimal) -> int:
    return max(0, -int(number.normalize().as_tuple().exponent))


def _past(bound: float, direction: int, integer: bool) -> float:
    """The nearest value beyond an exclusive bound that a JSON parser will not round back to it."""
    if integer or abs(bound) > 2**53:
        return direction * (math.floor(direction * bound) + (1 if integer else int(abs(bound)) >> 50))
    return math.nextafter(bound, direction * math.inf)


def _numeral(units: int, places: int) -> str:
    whole, fraction = divmod(abs(units), 10**places)
    return "-" * (units < 0) + f"{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")


def _multiples(step: int, places: int, digits: int) -> str:
    whole = rf"(0|[1-9]\d{{0,{digits - 1}}})"
    if step == 1:
        return whole + (rf"(\.\d{{1,{places}}})?" if places else "")
    # A step that divides a power of ten shows in the last few digits.
    width = next((width for width in range(max(places, 1), _DIGITS) if 10**width % step == 0), _DIGITS)
    if 10**width // step > _MAX_LISTED or width == _DIGITS:
        raise Unsupported(f"this 'multipleOf' needs bounds that leave at most {_MAX_LISTED:,} values")
    short = [_numeral(value, places) for value in range(0, 10**width, step)]
    padded = [_numeral(10**width + value, places)[1:] for value in range(0, 10**width, step)]
    first, last = ["|".join(numerals).replace(".", r"\.") for numerals in (short, padded)]
    return rf"({first}|[1-9]\d{{0,{max(digits - width - 1, 0)}}}({last}))"


def _between(low: int, high: int, largest: int, places: int) -> str:
    """Lookaheads that hold an unsigned numeral to a range."""
    least = f"(?={_above(_numeral(low, places), or_equal=True)})" if low else ""
    return least + (f"(?!{_above(_numeral(high, places), or_equal=False)})" if high < largest else "")


def _above(numeral: str, *, or_equal: bool) -> str:
    """Matches the start of any greater numeral: one that is longer, or greater where it first differs."""
    whole, point, _ = numeral.partition(".")
    options = [rf"\d{{{len(whole) + 1}}}"]
    for at, digit in enumerate(numeral):
        if digit not in "9.":
            options.append(rf"{numeral[:at]}[{int(digit) + 1}-9]\d{{{max(len(whole) - at - 1, 0)}}}")
    options.append(numeral if or_equal else f"{numeral}{'' if point else '.'}0*[1-9]")
    return "|".join(options).replace(".", r"\.")
