"""Turns a JSON schema into grammar rules.

Every text that they allow fits the schema, apart from `uniqueItems` and a `maxLength` beside an intricate
pattern, which are left to the check of the reply. Not every valid text is allowed.
"""

from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from llm_server.constraints import strings
from llm_server.constraints.automata import add_pattern
from llm_server.constraints.conjunction import Conjunction
from llm_server.constraints.forms import (
    ANYTHING,
    EMPTY,
    NOTHING,
    Ahead,
    Anchor,
    Exactly,
    Form,
    Rule,
    Rules,
    either,
    repeat,
    series,
    whole,
)
from llm_server.constraints.limits import MAX_STEPS, Budget, TooComplex, Unsupported
from llm_server.constraints.members import State, member_states
from llm_server.constraints.numbers import number_pattern
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.schema import Schema
from llm_server.constraints.validation import Checker

WHITESPACE = r" ?|\n[ \t]{0,20}"  # bounded, or a small model writes spaces until its tokens run out
SPACE = "space"
CHARACTER = "string character"  # no rule of a user's grammar can have this name
_MAX_SET = 8
_LENIENT_STEPS = 60_000
_UNENFORCEABLE = {
    "if": "'if'",
    "contains": "'contains'",
    "dependentSchemas": "'dependentSchemas', or 'dependencies' on a schema",
}

Others = tuple[tuple[str, Schema | bool], ...]  # schemas that a value must not fit, each with its keyword


def schema_rules(schema: Schema, whitespace: str | None, budget: Budget, *, lenient: bool) -> Rules:
    """With `lenient`, a keyword that no grammar can enforce is left to verification, not refused."""
    return _Builder(schema, WHITESPACE if whitespace is None else whitespace, budget, lenient).build()


def _literal(value: Any) -> Form:
    return Exactly(msgspec.json.encode(value).decode())


class _Builder:
    def __init__(self, schema: Schema, whitespace: str, budget: Budget, lenient: bool) -> None:
        self.schema = schema
        self.budget = budget
        self.lenient = lenient
        # For patterns that the grammar can do without, so that a costly one leaves `budget` whole.
        self.spare_steps = 4 * _LENIENT_STEPS if lenient else MAX_STEPS
        self.checker = Checker(schema, budget)
        self.rules: Rules = {}
        self.known: dict[Hashable, Form] = {}
        self.todo: list[tuple[Rule, Conjunction, str, frozenset[int], Others]] = []
        self.spelled = cache(lambda ranges: self.named(strings.spelled(ranges)))
        self.character = Rule(CHARACTER)
        self.rules[CHARACTER] = strings.any_character(budget)
        blank = whole(read_pattern(r"[ \t\n\r]*", budget, writing=True))
        self.space = Rule(SPACE)
        self.rules[SPACE] = add_pattern(
            self.rules, series(blank, read_pattern(whitespace, budget, writing=True)), budget
        )
        if self.rules[SPACE] == NOTHING:
            raise Unsupported("the whitespace pattern matches no JSON whitespace")
        self.comma = series(",", self.space)

    def build(self) -> Rules:
        self.rules["root"] = self.value(Conjunction([self.schema], self.checker), "$")
        for rule, conjunction, place, chosen, others in self.todo:
            self.rules[rule.name] = self.define(conjunction, place, chosen, others)
        return self.rules

    def named(self, form: Form) -> Rule:
        self.budget.spend(4)
        rule = Rule(str(len(self.rules)))
        self.rules[rule.name] = form
        return rule

    def cannot(self, what: str, place: str) -> None:
        if not self.lenient:
            raise Unsupported(f"at {place[-200:]}, {what}")

    def value(
        self, conjunction: Conjunction, place: str, chosen: frozenset[int] = frozenset(), others: Others = ()
    ) -> Form:
        key = (tuple(map(id, conjunction.schemas)), chosen, tuple([id(other) for _, other in others]))
        if key not in self.known:
            self.known[key] = rule = self.named(NOTHING)
            self.todo.append((rule, conjunction, place[-300:], chosen, others))
        return self.known[key]

    def define(self, conjunction: Conjunction, place: str, chosen: frozenset[int], others: Others) -> Form:
        if any(other in ({}, True) for other in conjunction.each("not")):
            return NOTHING
        if (values := conjunction.listed()) is not None:
            excluded = [Conjunction([other], self.checker) for _, other in others]
            return either(
                [_literal(value) for value in values if not any(r.accepts(value) for r in excluded)]
            )
        for keyword in ("anyOf", "oneOf"):
            for options in conjunction.each(keyword):
                if id(options) not in chosen:
                    return self.options(keyword, options, conjunction, place, chosen | {id(options)}, others)
        for keyword, other in [*others, *[("not", other) for other in conjunction.each("not") if other]]:
            if not self.lenient and not conjunction.excludes(Conjunction([other], self.checker)):
                advice = "; use 'anyOf', or give each option a constant" if keyword == "oneOf" else ""
                self.cannot(
                    f"a grammar cannot keep a value from fitting what '{keyword}' rules out{advice}", place
                )
        for keyword in filter(conjunction.each, _UNENFORCEABLE):
            self.cannot(f"a grammar cannot enforce {_UNENFORCEABLE[keyword]}", place)
        return either([self.typed(kind, conjunction, place) for kind in conjunction.written_types()])

    def options(
        self,
        keyword: str,
        options: list[Any],
        conjunction: Conjunction,
        place: str,
        chosen: frozenset[int],
        others: Others,
    ) -> Form:
        forms = []
        for index, option in enumerate(options):
            excluded = options[:index] + options[index + 1 :] if keyword == "oneOf" else []
            self.budget.spend(len(excluded) // 2)
            forms.append(
                self.value(
                    conjunction.plus(option), place, chosen, (*others, *[(keyword, r) for r in excluded])
                )
            )
        return either(forms)

    def typed(self, kind: str, conjunction: Conjunction, place: str) -> Form:
        if kind == "object":
            return self.object(conjunction, place)
        if kind == "array":
            return self.array(conjunction, place)
        if kind == "string":
            return self.string(conjunction, place, [])
        if kind in ("boolean", "null"):
            return either(map(_literal, [None] if kind == "null" else [True, False]))
        try:
            pattern = number_pattern(conjunction.schemas, integer=kind == "integer")
        except Unsupported as error:
            self.cannot(str(error), place)
            pattern = number_pattern([], integer=kind == "integer")
        if pattern not in self.known:
            form = read_pattern(pattern, self.budget, writing=True)
            self.known[pattern] = add_pattern(self.rules, form, self.budget)
        return self.known[pattern]

    def string(self, conjunction: Conjunction, place: str, forms: list[Form]) -> Form:
        low, high = strings.lengths(conjunction.schemas, "Length")
        formats = [name for name in conjunction.each("format") if name in strings.FORMATS]
        try:
            forms = forms + [
                strings.searched(pattern, self.budget) for pattern in conjunction.each("pattern")
            ]
            # Beside a pattern a format is left out: zod writes both, and checks the pattern.
            if formats and not conjunction.each("pattern"):
                self.budget.spend(200)
                if not forms and (direct := strings.whole_format(formats[0], low, high)):
                    return series('"', self.named(direct), '"')
                forms.append(strings.endless_format(formats[0]))
                most = strings.MAX_FORMAT_LENGTH + low
                high = most if high is None else min(high, most)
            if conjunction.each("pattern") and high is not None:
                # Counting characters multiplies the pattern's states. Where that is too many, the pattern
                # alone is held, and `maxLength` is checked when the reply is verified.
                with suppress(Unsupported):
                    return self.quoted(strings.joined(forms, low, high), optional=True)
                return self.quoted(strings.joined(forms, low, None), optional=self.lenient)
            if forms:
                return self.quoted(strings.joined(forms, low, high), optional=self.lenient)
        except Unsupported as error:
            self.cannot(str(error), place)
        return series('"', repeat(self.character, low, high), '"')

    def quoted(self, form: Form, *, optional: bool) -> Form:
        """The JSON strings whose text matches `form`."""
        if form not in self.known:
            share = _LENIENT_STEPS if self.lenient else MAX_STEPS // 2
            budget = Budget(min(share, self.spare_steps)) if optional else self.budget
            try:
                self.known[form] = add_pattern(self.rules, form, budget, self.spelled)
            except TooComplex:
                raise Unsupported(
                    "the pattern is too complex; use smaller repeat counts or lengths"
                ) from None
            finally:
                self.spare_steps -= budget.spent if optional else 0
        return series('"', self.known[form], '"')

    def enclosed(self, brackets: str, content: Form, *, may_be_empty: bool) -> Form:
        inside = [series(self.space, content, self.space)] + [EMPTY] * may_be_empty
        return series(brackets[0], either(inside), brackets[1])

    def several(self, item: Form, low: int, high: int | None) -> Form:
        """A comma-separated list of `low` to `high` items, and at least one."""
        if high is not None and high < 1:
            return NOTHING
        return series(item, repeat(series(self.comma, item), max(low - 1, 0), high and high - 1))

    def array(self, conjunction: Conjunction, place: str) -> Form:
        low, high = strings.lengths(conjunction.schemas, "Items")
        fixed = max(map(len, conjunction.each("prefixItems")), default=0)
        rest = conjunction.of_item(fixed)
        if True in conjunction.each("uniqueItems") and (high is None or high > 1):
            values = None if fixed else rest.listed()
            if values is not None and len(values) <= _MAX_SET:
                distinct = {self.checker.identity(value): _literal(value) for value in values}
                return self.enclosed(
                    "[]", self.subsets(list(distinct.values()), low, high), may_be_empty=not low
                )
            # No grammar can make other items unique. Sets are common and models seldom repeat an item, so
            # `uniqueItems` is not refused, but checked when the reply is verified.
        content = self.several(self.value(rest, f"{place}[*]"), low - fixed, high and high - fixed)
        for index in reversed(range(fixed if high is None else min(fixed, high))):
            after = either([series(self.comma, content)] + [EMPTY] * (index + 1 >= low))
            content = self.named(series(self.value(conjunction.of_item(index), f"{place}[{index}]"), after))
        return self.enclosed("[]", content if high is None or low <= high else NOTHING, may_be_empty=not low)

    def subsets(self, values: list[Form], low: int, high: int | None) -> Form:
        @cache
        def more(left: tuple[Form, ...]) -> Form:
            count = len(values) - len(left) + 1
            options = []
            for value in left if high is None or count <= high else ():
                after = series(self.comma, more(tuple([other for other in left if other != value])))
                options.append(series(value, either([after] + [EMPTY] * (count >= low))))
            return self.named(either(options))

        return more(tuple(values))

    def object(self, conjunction: Conjunction, place: str) -> Form:
        names, required = list(conjunction.names()), set(conjunction.required())
        low, high = strings.lengths(conjunction.schemas, "Properties")
        extra = self.extra_member(conjunction, place) if conjunction.is_open() else NOTHING
        # Unnamed properties count as one at most, since a grammar cannot keep their names from repeating.
        if low > max(len(names) + conjunction.is_open(), 1):
            self.cannot("a grammar cannot enforce a 'minProperties' above the number of 'properties'", place)
            low = 1
        # Properties are counted only against a limit that the named ones could break.
        least = low if low > max(len(required), 1) else 0
        most = high if high is not None and high <= len(names) and (least or high < len(names)) else None
        try:
            layers, last = member_states(
                names, required, conjunction.dependencies(), least, most, self.budget
            )
        except Unsupported as error:
            self.cannot(str(error), place)
            least, most, high = 0, None, None
            layers, last = member_states(names, required, {}, least, most, self.budget)
        # Built from the last property to the first. By state: the form of one or more of the remaining
        # properties, and whether the object may end with none of them.
        rest: dict[State | None, tuple[Form, bool]] = {}
        for state in last:
            room = None if high is None else high - (len(names) if most is None else state.written)
            extras = self.several(extra, 1, room) if state.written + 1 >= least else NOTHING
            rest[state] = extras, state.written >= least
        for name, layer in zip(reversed(names), reversed(layers), strict=True):
            value = self.value(conjunction.of_property(name), f"{place}.{name}")
            following, rest = rest, {}
            for state, moves in layer.items():
                members, may_end = following.get(moves.write, (NOTHING, False))
                after = either([series(self.comma, members)] + [EMPTY] * may_end)
                members, may_end = following.get(moves.skip, (NOTHING, False))
                written = series(_literal(name), ":", self.space, value, after)
                rest[state] = self.named(either([written, members])), may_end
        members, may_end = rest[State()]
        return self.enclosed("{}", members, may_be_empty=may_end and not low)

    def extra_member(self, conjunction: Conjunction, place: str) -> Form:
        """A property that the schema does not name. It never repeats a named one, which it would replace."""
        keys = Conjunction(conjunction.each("propertyNames"), self.checker)
        names = conjunction.names()
        if (listed := keys.listed()) is not None:
            return either(
                series(
                    _literal(name),
                    ":",
                    self.space,
                    self.value(conjunction.of_property(name), f"{place}.{name}"),
                )
                for name in listed
                if isinstance(name, str) and name not in names
            )
        if any(map(keys.each, ("anyOf", "oneOf", "not", "if"))) or "string" not in keys.allowed_types():
            self.cannot("a grammar can enforce 'propertyNames' only as an enum, pattern or length", place)
        taken = series(either(map(Exactly, names)), Anchor("end"))
        forms = [series(Ahead(taken, negative=True), ANYTHING)] if names else []
        patterns = [pattern for found in conjunction.each("patternProperties") for pattern in found]
        if len(patterns) > 1:
            self.cannot("a grammar can enforce only one pattern in 'patternProperties'", place)
            return series(
                self.string(keys, place, forms),
                ":",
                self.space,
                self.value(Conjunction([], self.checker), place),
            )
        found = [
            next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties", True))
            for schema in conjunction.schemas
        ]
        for pattern in patterns:
            keys = keys.plus({"pattern": pattern})
        value = self.value(Conjunction(found, self.checker), f"{place}.*")
        return series(self.string(keys, place, forms), ":", self.space, value)
