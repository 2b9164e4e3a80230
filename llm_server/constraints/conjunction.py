"""The schemas that one value must satisfy together, with `$ref` and `allOf` expanded."""

from typing import Any

from llm_server.constraints.schema import BOUNDS, DEFS, TYPES, Schema, as_object
from llm_server.constraints.validation import Checker

_ANY, _NONE = as_object(True), as_object(False)  # shared, since schemas are told apart by identity
_HINTS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {*BOUNDS, "multipleOf"},
}


class Conjunction:
    def __init__(self, schemas: list[Schema | bool], checker: Checker) -> None:
        self.checker = checker
        found: dict[int, Schema] = {}
        todo = schemas[::-1]
        while todo:
            checker.budget.spend(3)
            given = todo.pop()
            schema = _ANY if given is True else _NONE if given is False else given
            if schema and id(schema) not in found:
                found[id(schema)] = schema
                todo += schema.get("allOf", [])[::-1]
                if "$ref" in schema:
                    todo.append(checker.definitions[schema["$ref"].removeprefix(DEFS)])
        self.schemas = [schema for schema in found.values() if schema.keys() - {"$ref", "allOf", "$defs"}]

    def each(self, keyword: str) -> list[Any]:
        self.checker.budget.spend(1 + len(self.schemas) // 8)
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def allowed_types(self) -> list[str]:
        kinds = list(TYPES)
        for listed in self.each("type"):
            names = [listed] if isinstance(listed, str) else listed
            kinds = [kind for kind in kinds if kind in names or (kind == "integer" and "number" in names)]
        return kinds

    def written_types(self) -> list[str]:
        """The types to generate. With no `type`, `properties` implies an object, and so on."""
        if self.each("type"):
            kinds = self.allowed_types()
        else:
            kinds = [kind for kind, keys in _HINTS.items() if any(map(self.each, keys))] or list(TYPES)
        return [kind for kind in kinds if kind != "integer" or "number" not in kinds]

    def listed(self) -> list[Any] | None:
        """The only values allowed, where `const` or `enum` lists them."""
        lists = [[value] for value in self.each("const")] + self.each("enum")
        if not lists:
            return None
        if len(self.schemas) == 1 and len(lists) == 1 and len(self.schemas[0].keys() - {"type"}) == 1:
            self.checker.budget.spend(len(lists[0]))
            if "string" in self.allowed_types() and all(isinstance(value, str) for value in lists[0]):
                return list(lists[0])  # the usual case, which needs no validator
        return [value for value in lists[0] if self.accepts(value)]

    def accepts(self, value: Any) -> bool:
        return all(self.checker.fault(schema, value) is None for schema in self.schemas)

    def required(self) -> dict[str, None]:
        return dict.fromkeys([name for names in self.each("required") for name in names])

    def names(self) -> dict[str, None]:
        """The properties that have a name, in the order in which they are written."""
        names = dict.fromkeys([name for names in self.each("properties") for name in names]) | self.required()
        for needs in self.each("dependentRequired"):
            names |= dict.fromkeys([each for name, targets in needs.items() for each in (name, *targets)])
        self.checker.budget.spend(len(names) // 4)
        return names

    def dependencies(self) -> dict[str, set[str]]:
        """By property, those that must be present beside it."""
        found: dict[str, set[str]] = {}
        for needs in self.each("dependentRequired"):
            for name, targets in needs.items():
                found.setdefault(name, set()).update(targets)
        return found

    def is_open(self) -> bool:
        """Whether to generate unnamed properties: only if the schema asks for them, or names none."""
        extras = self.each("additionalProperties")
        invited = extras or not self.each("properties")
        return bool(self.each("patternProperties") or (invited and False not in extras))

    def of_property(self, name: str) -> "Conjunction":
        found: list[Schema | bool] = []
        for schema in self.schemas:
            patterns = schema.get("patternProperties", {})
            own = [value for pattern, value in patterns.items() if self.checker.finds(pattern, name)]
            if name in schema.get("properties", ()):
                own.append(schema["properties"][name])
            found += own or [schema.get("additionalProperties", True)]
            if "propertyNames" in schema and self.checker.fault(as_object(schema["propertyNames"]), name):
                found.append(False)
        return Conjunction(found, self.checker)

    def of_item(self, index: int) -> "Conjunction":
        found = []
        for schema in self.schemas:
            first = schema.get("prefixItems", ())
            found.append(first[index] if index < len(first) else schema.get("items", True))
        return Conjunction(found, self.checker)

    def plus(self, schema: Schema | bool) -> "Conjunction":
        return Conjunction([*self.schemas, schema], self.checker)

    def excludes(self, other: "Conjunction", depth: int = 0) -> bool:
        """True only if it is certain that no value generated for these schemas satisfies `other`.

        Any `anyOf` or `oneOf` of our own must already be chosen, since an option may add properties.
        """
        if (values := self.listed()) is not None:
            return not any(map(other.accepts, values))
        undecided = depth > 0 and bool(self.each("anyOf") or self.each("oneOf"))
        for options in other.each("anyOf") + other.each("oneOf"):
            if all(self.excludes(Conjunction([option], self.checker), depth) for option in options):
                return True
        theirs = {"number" if kind == "integer" else kind for kind in other.allowed_types()}
        ours = self.allowed_types() if undecided else self.written_types()
        shared = theirs & {"number" if kind == "integer" else kind for kind in ours}
        if shared != {"object"} or undecided or depth > 3:
            return not shared
        if not self.is_open() and other.required().keys() - self.names().keys():
            return True
        pairs = ((self.of_property(name), other.of_property(name)) for name in self.required())
        return any({} in its.each("not") or mine.excludes(its, depth + 1) for mine, its in pairs)
