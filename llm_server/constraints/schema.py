"""Reads a JSON schema of any draft into one form: draft 2020-12, with every `$ref` naming a root `$defs`."""

import re
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

import msgspec

from llm_server.constraints.limits import MAX_DEPTH, Budget, Unsupported
from llm_server.constraints.patterns import NotRegular, read_pattern

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
DEFS = "#/$defs/"
_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_OLDER_SPELLINGS = {"prefixItems": "items", "dependentSchemas": "dependencies"}  # for a place in an error
_COUNTS = [side + what for side in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 10**309


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_PLAIN: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_COUNTS, ("a whole number", lambda n: _is_number(n) and n >= 0 and n == int(n))),
    **dict.fromkeys(BOUNDS, ("a number", _is_number)),
    **dict.fromkeys(("pattern", "format"), ("a string", lambda text: isinstance(text, str))),
    "multipleOf": ("a number above 0", lambda step: _is_number(step) and step > 0),
    "type": (
        f"one or more of {', '.join(TYPES)}",
        lambda kind: kind in TYPES or (_is_names(kind) and bool(kind) and set(kind) <= set(TYPES)),
    ),
    "enum": ("a list", lambda values: isinstance(values, list)),
    "const": ("a value", lambda _: True),
    "required": ("a list of names", _is_names),
    "uniqueItems": ("true or false", lambda flag: isinstance(flag, bool)),
    "dependentRequired": (
        "lists of names by name",
        lambda needs: isinstance(needs, dict) and all(map(_is_names, needs.values())),
    ),
}


def read_schema(document: Any, budget: Budget, *, lenient: bool = False, prefix: str = "d") -> Schema:
    """Keep only the keywords that restrict a value. With `lenient`, a malformed one is dropped."""
    reader = _Reader(document, budget, lenient, prefix)
    root = as_object(reader.read(document, "#", 0))
    definitions = {}
    for name, place, target in reader.targets:
        definitions[name] = as_object(reader.read(target, place, 0))
    settled: dict[str, bool] = {}
    for definition in definitions.values():
        _check_descent(definition, definitions, settled)
    return {**root, "$defs": definitions} if definitions else root


def is_recursive(schema: Schema) -> bool:
    uses = {
        name: re.findall(r'"#/\$defs/(\w+)"', msgspec.json.encode(definition).decode())
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def as_object(schema: Schema | bool) -> Schema:
    return schema if isinstance(schema, dict) else {} if schema else {"not": {}}


def _check_descent(schema: Any, definitions: Schema, settled: dict[str, bool]) -> None:
    """Refuses a reference that comes back to itself without entering an object or an array."""
    if not isinstance(schema, dict):
        return
    inner = [schema.get(key) for key in ("not", "if", "then", "else")]
    inner += [option for key in ("allOf", "anyOf", "oneOf") for option in schema.get(key, ())]
    for option in [*inner, *schema.get("dependentSchemas", {}).values()]:
        _check_descent(option, definitions, settled)
    if name := schema.get("$ref", "").removeprefix(DEFS):
        if name not in settled:
            settled[name] = False
            _check_descent(definitions[name], definitions, settled)
            settled[name] = True
        if not settled[name]:
            raise Unsupported("a '$ref' leads back to itself without entering a property or an item")


class _Reader:
    def __init__(self, document: Any, budget: Budget, lenient: bool, prefix: str) -> None:
        self.document = document
        self.budget = budget
        self.lenient = lenient
        self.prefix = prefix
        self.targets: list[tuple[str, str, Any]] = []
        self.names: dict[int, str] = {}

    def read(self, schema: Any, place: str, depth: int) -> Schema | bool:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self.malformed(f"the schema at {place} must be an object")
            return {}
        if depth > MAX_DEPTH:
            raise Unsupported(f"the schema is nested more than {MAX_DEPTH} deep")
        self.budget.spend(4 + 2 * len(schema))
        result: Schema = {}
        for key, value in _modern(schema).items():
            here = f"{place}/{key if key in schema else _OLDER_SPELLINGS.get(key, key)}"
            if key in _ONE:
                result[key] = self.read(value, here, depth + 1)
            elif key in _LISTS and isinstance(value, list) and (value or key == "prefixItems"):
                result[key] = [self.read(item, f"{here}/{n}", depth + 1) for n, item in enumerate(value)]
            elif key in _MAPS and isinstance(value, dict):
                result[key] = {
                    name: self.read(item, f"{here}/{name[:80]}", depth + 1)
                    for name, item in value.items()
                    if key != "patternProperties" or self.is_pattern(name, here)
                }
            elif key in _LISTS or key in _MAPS:
                self.malformed(
                    f"'{key}' at {place} must be {'a list' if key in _LISTS else 'a map'} of schemas"
                )
            elif key == "$ref":
                result[key] = DEFS + self.reference(value, place)
            elif key in ("$dynamicRef", "$recursiveRef"):
                raise Unsupported(f"'{key}' at {place} is not supported; use '$ref'")
            elif key in ("unevaluatedProperties", "unevaluatedItems") and value not in (True, {}):
                self.malformed(f"'{key}' at {place} is not supported beside other schemas")
            elif key in _PLAIN and not _PLAIN[key][1](value):
                self.malformed(f"'{key}' at {place} must be {_PLAIN[key][0]}")
            elif key in _PLAIN and (key != "pattern" or self.is_pattern(value, here)):
                result[key] = int(value) if key in _COUNTS else value
        if "enum" not in result and (labelled := _labelled_enum(result.get("oneOf"))):
            result["enum"] = labelled
            del result["oneOf"]
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def malformed(self, why: str) -> None:
        if not self.lenient:
            raise Unsupported(why)

    def is_pattern(self, source: str, place: str) -> bool:
        try:
            read_pattern(source, self.budget, writing=True)
        except Unsupported as error:
            self.malformed(f"at {place}, {error}")
            return isinstance(error, NotRegular)
        return True

    def reference(self, address: Any, place: str) -> str:
        where = f"the '$ref' {str(address)[:200]!r} at {place}"
        base, mark, pointer = str(address).partition("#")
        if not isinstance(address, str) or base not in ("", self.document.get("$id")) or not (base or mark):
            raise Unsupported(f"{where} points outside the schema, and nothing is ever fetched")
        if pointer[:1] not in ("", "/"):
            raise Unsupported(f"{where} names an anchor; use a pointer such as '#/$defs/Name'")
        target = self.document
        for step in unquote(pointer).split("/")[1:]:
            try:
                target = target[
                    int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                ]
            except (LookupError, TypeError, ValueError):
                self.malformed(f"{where} points at nothing")
                target = True
                break
        if id(target) not in self.names:
            self.names[id(target)] = f"{self.prefix}{len(self.targets)}"
            self.targets.append((self.names[id(target)], "#" + pointer[:200], target))
        return self.names[id(target)]


def _labelled_enum(options: list[Any] | None) -> list[str]:
    """The values of a `oneOf` of different constants, which is how an enum's values are given titles."""
    values = [
        option.get("const") for option in options or () if option is not True and option and len(option) == 1
    ]
    names = [value for value in values if isinstance(value, str)]
    return names if len(set(names)) == len(options or ()) else []


def _modern(schema: Schema) -> Schema:
    """The keywords of drafts 4 to 7 in today's spelling. A null keyword is an absent one."""
    schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}:
        for key, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
            if key in schema:
                schema.setdefault(plain, schema.pop(key))
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    split: Schema = {}
    if isinstance(needs := schema.get("dependencies"), dict):
        for name, need in needs.items():
            keyword = "dependentRequired" if _is_names(need) else "dependentSchemas"
            split.setdefault(keyword, {})[name] = need
    return schema | split
