"""Limits on the structure of JSON, checked on its bytes: decoded, `{}` takes up to 40 times its size."""

import re
from collections.abc import Iterator
from itertools import accumulate

from llm_server.config import LimitsConfig
from llm_server.errors import invalid
from llm_server.runtime.pacing import yield_to_loop

# A body may have this many objects and arrays, and one more for every BYTES_PER_CONTAINER of its size.
# The densest conversation, of one-letter messages in content parts, has one for every 18 bytes.
BASE_CONTAINERS = 100_000
BYTES_PER_CONTAINER = 16
MAX_KEYS = 25_000  # of one object: in a much larger dict, each key takes twice as long to add

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SCAN_BYTES = 100_000  # too few to hold MAX_KEYS keys
_FLAT_OBJECT = re.compile(rb"\{:*\}")
_BRACE_OR_KEYS = re.compile(rb"[{}]|:+")


def check_structure(data: bytes, limits: LimitsConfig) -> None:
    """Raises a 400 for JSON that is too deep, or has too many values, before any of it is decoded."""
    max_depth, max_values = limits.max_json_depth, limits.max_json_values
    if len(data) <= min(_SCAN_BYTES, max_values) and data.count(b"[") + data.count(b"{") <= max_depth:
        return
    max_containers = BASE_CONTAINERS + len(data) // BYTES_PER_CONTAINER
    depth = containers = values = 0
    keys = [0]
    for marks in _punctuation(data):
        steps = marks.translate(_STEPS, b",:")
        opened = steps.count(1)
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > max_depth:
            raise invalid(f"The JSON is nested deeper than the limit (max_json_depth) of {max_depth}.")
        closed = len(steps) - opened
        depth, containers = depth + opened - closed, containers + opened
        values += len(marks) - closed  # each value or key follows a comma, a colon or an opening bracket
        if values > max_values:
            raise invalid(
                f"The JSON has more values and keys than the limit (max_json_values) of {max_values}."
            )
        if containers > max_containers:
            raise invalid(
                f"The JSON has more objects and arrays than the limit of {BASE_CONTAINERS}, "
                f"plus one for every {BYTES_PER_CONTAINER} of its bytes."
            )
        if len(data) > _SCAN_BYTES:
            _count_keys(marks, keys)


def _count_keys(marks: bytes, keys: list[int]) -> None:
    """`keys` has a count for each object that is open before `marks`, after one for the top level."""
    for mark in _BRACE_OR_KEYS.findall(_FLAT_OBJECT.sub(b"", marks.translate(None, b"[],"))):
        if mark == b"{":
            keys.append(0)
        elif mark != b"}":
            keys[-1] += len(mark)
            if keys[-1] > MAX_KEYS:
                raise invalid(f"An object in the JSON has more keys than the limit of {MAX_KEYS}.")
        elif len(keys) > 1:
            keys.pop()


def _punctuation(data: bytes) -> Iterator[bytes]:
    """The brackets, commas and colons that are outside strings, a piece of `data` at a time."""
    inside, escape = 0, b""
    for start in range(0, len(data), _SCAN_BYTES):
        if start:
            yield_to_loop()
        text = (escape + data[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * text.endswith(b"\\")
        # With escapes gone, every second run between quotes is outside a string.
        runs = text.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        yield b"".join(runs[inside::2])
        inside = (inside + len(runs) - 1) % 2
