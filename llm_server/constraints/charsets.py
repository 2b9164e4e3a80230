"""Sets of characters, as sorted ranges of code points that neither overlap nor touch."""

import re
import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache

from llm_server.constraints.limits import Unsupported

Ranges = tuple[tuple[int, int], ...]

ALL: Ranges = ((0, sys.maxunicode),)
# llama.cpp ends its strings at NUL, and surrogates have no UTF-8.
WRITABLE: Ranges = ((1, 0xD7FF), (0xE000, sys.maxunicode))


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def of(characters: str) -> Ranges:
    return merged([(ord(character), ord(character)) for character in characters])


def inverse(ranges: Ranges) -> Ranges:
    lows = [0, *[high + 1 for _, high in ranges]]
    highs = [*[low - 1 for low, _ in ranges], sys.maxunicode]
    return tuple([(low, high) for low, high in zip(lows, highs, strict=True) if low <= high])


@lru_cache(maxsize=512)
def common(first: Ranges, second: Ranges) -> Ranges:
    return inverse(merged(inverse(first) + inverse(second)))


def holds(ranges: Ranges, point: int) -> bool:
    index = bisect_right(ranges, (point, sys.maxunicode))
    return index > 0 and point <= ranges[index - 1][1]


def _found(finder: "re.Pattern[str]", end: int = sys.maxunicode + 1) -> Ranges:
    found: list[tuple[int, int]] = []
    for start in range(0, end, 0x8000):  # in pieces, so that no large buffer is left in the heap
        points = array("I", range(start, min(end, start + 0x8000)))
        text = points.tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
        found += [(start + run.start(), start + run.end() - 1) for run in finder.finditer(text)]
    return merged(found)


@cache
def shorthand(letter: str, *, only_ascii: bool) -> Ranges:
    r"""\d, \w or \s."""
    if only_ascii:
        return _found(re.compile(rf"\{letter}+", re.ASCII), 128)
    return _found(re.compile(rf"\{letter}+"), 0x40000)  # no later plane has letters, digits or spaces


@lru_cache(maxsize=64)
def unicode_property(name: str) -> Ranges:
    import regex

    try:
        return _found(regex.compile(rf"\p{{{name}}}+"), 0x40000)  # type: ignore[arg-type]
    except regex.error:
        raise Unsupported(rf"\p{{{name}}} is not a Unicode property") from None


@cache
def _case_pairs() -> tuple[tuple[int, int], ...]:
    swapped = ((point, chr(point).swapcase()) for point in range(0x2000))
    return tuple([(point, ord(other)) for point, other in swapped if other.swapcase() == chr(point) != other])


def either_case(ranges: Ranges) -> Ranges:
    return merged([*ranges, *[(other, other) for point, other in _case_pairs() if holds(ranges, point)]])
