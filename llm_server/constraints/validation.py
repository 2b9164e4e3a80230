"""Validates a value with jsonschema, replacing the keywords that could take unbounded time."""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache
from typing import Any

from llm_server.constraints.forms import ANYTHING, series
from llm_server.constraints.limits import Budget, TooComplex
from llm_server.constraints.patterns import NotRegular, read_pattern
from llm_server.constraints.schema import DEFS, Schema, as_object
from llm_server.constraints.walker import Walker

_BACKTRACKING_SECONDS = 0.05
_MAX_UNROLLED = 100_000

Keyword = Callable[[Any, Any, Any, Schema], Any]


class Checker:
    """Checks values against the parts of one schema that `read_schema` gave, all on one budget."""

    def __init__(self, root: Schema, budget: Budget) -> None:
        self.definitions: Schema = root.get("$defs", {})
        self.budget = budget
        self._searches: dict[str, Callable[[str], bool]] = {}
        self._enums: dict[int, set[Hashable]] = {}

    def fault(self, schema: Schema, value: Any) -> str | None:
        """Names the first keyword that the value breaks, and quotes nothing of the value."""
        token = _current.set(self)
        try:
            error = next(_validator()(schema).iter_errors(value), None)
        finally:
            _current.reset(token)
        if error is None:
            return None
        return f"'{error.validator or 'false'}' at #/{'/'.join(map(str, error.relative_schema_path))}"

    def finds(self, pattern: str, text: str) -> bool:
        if pattern not in self._searches:
            try:
                form = series(ANYTHING, read_pattern(pattern, self.budget, writing=False), ANYTHING)
                self._searches[pattern] = Walker(form, self.budget).matches
            except NotRegular:
                self._searches[pattern] = lambda text: self._backtrack(pattern, text)
        return self._searches[pattern](text)

    def lists(self, values: list[Any], value: Any) -> bool:
        if id(values) not in self._enums:
            self._enums[id(values)] = {self.identity(listed) for listed in values}
        return self.identity(value) in self._enums[id(values)]

    def identity(self, value: Any) -> Hashable:
        """Equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
        self.budget.spend()
        if isinstance(value, dict):
            return frozenset([(name, self.identity(item)) for name, item in value.items()])
        if isinstance(value, list):
            return tuple(map(self.identity, value))
        return (isinstance(value, bool), value)

    def _backtrack(self, pattern: str, text: str) -> bool:
        import regex

        # The timeout does not cover compiling, which unrolls nested repeats, so bound their product first.
        counts = [int(count) or 1 for count in re.findall(r"\)\{(\d{1,24})", pattern)]
        longest = max(map(int, re.findall(r"\{(\d{1,24})", pattern)), default=1)
        if math.prod(counts) * max(longest, 1) * len(pattern) > _MAX_UNROLLED * 10:
            raise TooComplex
        self.budget.spend(10_000)
        try:
            return regex.search(pattern, text, timeout=_BACKTRACKING_SECONDS) is not None
        except (TimeoutError, regex.error):
            raise TooComplex from None


_current: ContextVar[Checker] = ContextVar("checker")  # jsonschema gives keywords no argument of ours


def _is_multiple(value: Any, step: float) -> bool:
    # By their decimal digits: in binary, 0.07 is no multiple of 0.01.
    return type(value) not in (int, float) or Fraction(str(value)) % Fraction(str(step)) == 0


def _is_unique(value: Any, wanted: bool) -> bool:
    if not (wanted and isinstance(value, list)):
        return True
    return len(set(map(_current.get().identity, value))) == len(value)


_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "pattern": lambda value, pattern: not isinstance(value, str) or _current.get().finds(pattern, value),
    "enum": lambda value, values: _current.get().lists(values, value),
    "multipleOf": _is_multiple,
    "uniqueItems": _is_unique,
}


def _reference(validator: Any, address: str, value: Any, _: Schema) -> Any:
    return validator.descend(value, _current.get().definitions[address.removeprefix(DEFS)])


def _pattern_properties(validator: Any, patterns: Schema, value: Any, _: Schema) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if _current.get().finds(pattern, name):
                yield from validator.descend(value[name], schema, schema_path=pattern)


def _additional_properties(validator: Any, extra: Any, value: Any, schema: Schema) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        matched = (_current.get().finds(pattern, name) for pattern in schema.get("patternProperties", ()))
        if name not in schema.get("properties", ()) and not any(matched):
            yield from validator.descend(value[name], as_object(extra))


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def tested(test: Callable[[Any, Any], bool]) -> Keyword:
        return lambda _, wanted, value, __: () if test(value, wanted) else [ValidationError("")]

    def metered(keyword: Keyword) -> Keyword:
        def run(validator: Any, wanted: Any, value: Any, schema: Schema) -> Any:
            walked = (value,) if wanted is schema.get("enum") else (wanted, value)
            sizes = [len(part) for part in walked if isinstance(part, dict | list | str)]
            _current.get().budget.spend(8 + sum(sizes) // 16)
            return keyword(validator, wanted, value, schema)

        return run

    keywords: dict[str, Keyword] = {
        **Draft202012Validator.VALIDATORS,
        **{name: tested(test) for name, test in _TESTS.items()},
        "$ref": _reference,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    extend: Any = validators.extend
    return extend(Draft202012Validator, {name: metered(keyword) for name, keyword in keywords.items()})
