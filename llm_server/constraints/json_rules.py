"""Turns a schema into rules. All that they allow fits it, `uniqueItems` aside, but not the reverse."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import msgspec

from llm_server.constraints import strings
from llm_server.constraints.automata import add_pattern
from llm_server.constraints.demands import Demands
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
from llm_server.constraints.limits import Budget, TooComplex, Unsupported
from llm_server.constraints.numbers import number_pattern
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.schema import Schema
from llm_server.constraints.validation import Checker

WHITESPACE = r" ?|\n[ \t]{0,20}"  # bounded, or a small model writes spaces until its tokens run out
SPACE = "space"
_MAX_SET = 8
_LENIENT_STEPS = 60_000
_UNENFORCEABLE = ("if", "contains", "dependentRequired", "dependentSchemas")

Others = tuple[tuple[str, Schema | bool], ...]  # schemas that a value must not fit, each with its keyword


def schema_rules(schema: Schema, whitespace: str | None, budget: Budget, *, lenient: bool) -> Rules:
    """With `lenient`, what rules cannot enforce is left to the check of the reply instead of refused."""
    return _Builder(schema, WHITESPACE if whitespace is None else whitespace, budget, lenient).build()


def _literal(value: Any) -> Form:
    return Exactly(msgspec.json.encode(value).decode())


class _Builder:
    def __init__(self, schema: Schema, whitespace: str, budget: Budget, lenient: bool) -> None:
        self.schema = schema
        self.budget = budget
        self.lenient = lenient
        self.spare = 4 * _LENIENT_STEPS
        self.checker = Checker(schema, budget)
        self.rules: Rules = {}
        self.known: dict[Hashable, Form] = {}
        self.todo: list[tuple[Rule, Demands, str, frozenset[int], Others]] = []
        self.spelled = cache(lambda ranges: self.named(strings.spelled(ranges)))
        self.character = self.named(strings.any_character(budget))
        blank = whole(read_pattern(r"[ \t\n\r]*", budget, writing=True))
        self.space = Rule(SPACE)
        self.rules[SPACE] = add_pattern(
            self.rules, series(blank, read_pattern(whitespace, budget, writing=True)), budget
        )
        if self.rules[SPACE] == NOTHING:
            raise Unsupported("the whitespace pattern matches no JSON whitespace")
        self.comma = series(",", self.space)

    def build(self) -> Rules:
        self.rules["root"] = self.value(Demands([self.schema], self.checker), "$")
        for rule, demands, place, chosen, others in self.todo:
            self.rules[rule.name] = self.define(demands, place, chosen, others)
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
        self, demands: Demands, place: str, chosen: frozenset[int] = frozenset(), others: Others = ()
    ) -> Form:
        key = (tuple(map(id, demands.schemas)), chosen, tuple([id(other) for _, other in others]))
        if key not in self.known:
            self.known[key] = rule = self.named(NOTHING)
            self.todo.append((rule, demands, place[-300:], chosen, others))
        return self.known[key]

    def define(self, demands: Demands, place: str, chosen: frozenset[int], others: Others) -> Form:
        if any(other in ({}, True) for other in demands.each("not")):
            return NOTHING
        if (values := demands.listed()) is not None:
            rivals = [Demands([other], self.checker) for _, other in others]
            return either([_literal(value) for value in values if not any(r.accepts(value) for r in rivals)])
        for keyword in ("anyOf", "oneOf"):
            for options in demands.each(keyword):
                if id(options) not in chosen:
                    return self.options(keyword, options, demands, place, chosen | {id(options)}, others)
        for keyword, other in [*others, *[("not", other) for other in demands.each("not") if other]]:
            if not self.lenient and not demands.excludes(Demands([other], self.checker)):
                advice = "; use 'anyOf', or give each option a constant" if keyword == "oneOf" else ""
                self.cannot(
                    f"a grammar cannot keep a value from fitting what '{keyword}' rules out{advice}", place
                )
        for keyword in filter(demands.each, _UNENFORCEABLE):
            self.cannot(f"a grammar cannot enforce '{keyword}'", place)
        return either([self.typed(kind, demands, place) for kind in demands.written_types()])

    def options(
        self,
        keyword: str,
        options: list[Any],
        demands: Demands,
        place: str,
        chosen: frozenset[int],
        others: Others,
    ) -> Form:
        forms = []
        for index, option in enumerate(options):
            rivals = options[:index] + options[index + 1 :] if keyword == "oneOf" else []
            self.budget.spend(len(rivals) // 2)
            forms.append(
                self.value(demands.plus(option), place, chosen, (*others, *[(keyword, r) for r in rivals]))
            )
        return either(forms)

    def typed(self, kind: str, demands: Demands, place: str) -> Form:
        if kind == "object":
            return self.object(demands, place)
        if kind == "array":
            return self.array(demands, place)
        if kind == "string":
            return self.string(demands, place, [])
        if kind in ("boolean", "null"):
            return either(map(_literal, [None] if kind == "null" else [True, False]))
        try:
            pattern = number_pattern(demands.schemas, integer=kind == "integer")
        except Unsupported as error:
            self.cannot(str(error), place)
            pattern = number_pattern([], integer=kind == "integer")
        if pattern not in self.known:
            form = read_pattern(pattern, self.budget, writing=True)
            self.known[pattern] = add_pattern(self.rules, form, self.budget)
        return self.known[pattern]

    def string(self, demands: Demands, place: str, forms: list[Form]) -> Form:
        low, high = strings.lengths(demands.schemas, "Length")
        formats = [name for name in demands.each("format") if name in strings.FORMATS]
        try:
            forms = forms + [strings.searched(pattern, self.budget) for pattern in demands.each("pattern")]
            # Beside a pattern a format is left out: zod writes both, and checks the pattern.
            if formats and not demands.each("pattern"):
                self.budget.spend(200)
                if not forms and (direct := strings.whole_format(formats[0], low, high)):
                    return series('"', self.named(direct), '"')
                forms.append(strings.endless_format(formats[0]))
                most = strings.MAX_FORMAT_LENGTH + low
                high = most if high is None else min(high, most)
            if forms:
                return series('"', self.text_pattern(strings.joined(forms, low, high)), '"')
        except Unsupported as error:
            self.cannot(str(error), place)
        return series('"', repeat(self.character, low, high), '"')

    def text_pattern(self, form: Form) -> Form:
        if form not in self.known:
            # One costly pattern must not use up the budget of a whole set of tools.
            budget = Budget(min(_LENIENT_STEPS, self.spare)) if self.lenient else self.budget
            try:
                self.known[form] = add_pattern(self.rules, form, budget, self.spelled)
            except TooComplex:
                raise Unsupported(
                    "the pattern is too complex; use smaller repeat counts or lengths"
                ) from None
            finally:
                self.spare -= budget.spent
        return self.known[form]

    def enclosed(self, brackets: str, content: Form, *, may_be_empty: bool) -> Form:
        inside = [series(self.space, content, self.space)] + [EMPTY] * may_be_empty
        return series(brackets[0], either(inside), brackets[1])

    def several(self, item: Form, low: int, high: int | None) -> Form:
        """At least one, with commas."""
        if high is not None and high < 1:
            return NOTHING
        return series(item, repeat(series(self.comma, item), max(low - 1, 0), high and high - 1))

    def array(self, demands: Demands, place: str) -> Form:
        low, high = strings.lengths(demands.schemas, "Items")
        fixed = max(map(len, demands.each("prefixItems")), default=0)
        rest = demands.of_item(fixed)
        if True in demands.each("uniqueItems") and (high is None or high > 1):
            values = None if fixed else rest.listed()
            if values is not None and len(values) <= _MAX_SET:
                distinct = {self.checker.identity(value): _literal(value) for value in values}
                return self.enclosed(
                    "[]", self.subsets(list(distinct.values()), low, high), may_be_empty=not low
                )
            # No grammar keeps other items apart. Sets are common and models seldom repeat an item, so
            # this alone is left to the check of the reply.
        content = self.several(self.value(rest, f"{place}[*]"), low - fixed, high and high - fixed)
        for index in reversed(range(fixed if high is None else min(fixed, high))):
            after = either([series(self.comma, content)] + [EMPTY] * (index + 1 >= low))
            content = self.named(series(self.value(demands.of_item(index), f"{place}[{index}]"), after))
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

    def object(self, demands: Demands, place: str) -> Form:
        names, required = demands.names(), demands.required()
        low, high = strings.lengths(demands.schemas, "Properties")
        if low > max(len(required), 1):
            self.cannot("a grammar cannot enforce a 'minProperties' above 1 and above those required", place)
        if high is not None and high < len(names):
            self.cannot("a grammar cannot enforce a 'maxProperties' below the number of 'properties'", place)
            high = None
        extra = self.extra_member(demands, place) if demands.is_open() else NOTHING
        # Built from the back: `members` is one or more of those from here on, in order.
        members = self.several(extra, 1, None if high is None else high - len(names))
        optional = True
        for name in reversed(names):
            value = self.value(demands.of_property(name), f"{place}.{name}")
            after = either([series(self.comma, members)] + [EMPTY] * optional)
            written = series(_literal(name), ":", self.space, value, after)
            members = self.named(written if name in required else either([written, members]))
            optional &= name not in required
        return self.enclosed("{}", members, may_be_empty=optional and not low)

    def extra_member(self, demands: Demands, place: str) -> Form:
        """A property that the schema does not name. It never repeats a named one, which it would replace."""
        keys = Demands(demands.each("propertyNames"), self.checker)
        names = demands.names()
        if (listed := keys.listed()) is not None:
            return either(
                series(
                    _literal(name), ":", self.space, self.value(demands.of_property(name), f"{place}.{name}")
                )
                for name in listed
                if isinstance(name, str) and name not in names
            )
        if any(map(keys.each, ("anyOf", "oneOf", "not", "if"))) or "string" not in keys.allowed_types():
            self.cannot("a grammar can enforce 'propertyNames' only as an enum, pattern or length", place)
        taken = series(either(map(Exactly, names)), Anchor("end"))
        forms = [series(Ahead(taken, negative=True), ANYTHING)] if names else []
        patterns = [pattern for found in demands.each("patternProperties") for pattern in found]
        if len(patterns) > 1:
            self.cannot("a grammar can enforce only one pattern in 'patternProperties'", place)
            return series(
                self.string(keys, place, forms), ":", self.space, self.value(Demands([], self.checker), place)
            )
        found = [
            next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties", True))
            for schema in demands.schemas
        ]
        for pattern in patterns:
            keys = keys.plus({"pattern": pattern})
        value = self.value(Demands(found, self.checker), f"{place}.*")
        return series(self.string(keys, place, forms), ":", self.space, value)
