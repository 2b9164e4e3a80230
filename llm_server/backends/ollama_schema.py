r"""Rewrites a constraint as a schema that Ollama can turn into a grammar.

Ollama crashes, for all its users, on a grammar that it cannot parse. Its converter writes one for a
pattern with `\d`, for a count above 2,000, for extra properties beside non-ASCII names, and for a schema
whose grammar outgrows a fixed buffer. A minimum count above its maximum fills its memory. So only known
forms are passed on. A keyword that the converter would ignore is left out; the reply is checked against the
whole schema afterwards.
"""

import json
from typing import Any

from llm_server import constraints
from llm_server.constraints import charsets
from llm_server.constraints.forms import Anchor, Chars, Either, Exactly, Form, Repeat, Series
from llm_server.constraints.limits import Budget, TooComplex, Unsupported
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.schema import BOUNDS, TYPES, Schema
from llm_server.errors import unsupported
from llm_server.generation import Constraint

_MAX_COUNT = 2000
# Ollama's grammar buffer is four times the schema's length, within these bounds. Padding enlarges it.
_MIN_BUFFER, _MAX_BUFFER = 2**15, 2**20
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))


def safe_schema(constraint: Constraint) -> Schema:
    schema = constraints.to_schema(constraint)
    if schema is None:
        raise unsupported("structured_outputs", "the model's engine takes only a JSON schema")
    writer = _Writer()
    try:
        safe = writer.schema(schema, 0)
        if "$defs" in schema:
            safe["$defs"] = {name: writer.schema(each, 24) for name, each in schema["$defs"].items()}
    except Unsupported as error:
        raise unsupported("response_format", f"the model's engine cannot take {error}") from None
    except (TooComplex, RecursionError):
        raise unsupported("response_format", "the schema is too large for the model's engine") from None
    if writer.size > _MIN_BUFFER:
        safe["$comment"] = " " * (writer.size // 4)
    return safe


class _Writer:
    """`path` is the length of the grammar rule's name, which grows with each level of nesting."""

    def __init__(self) -> None:
        self.size = 4000  # an upper bound on the grammar's length
        self._budget = Budget()

    def schema(self, schema: Schema | bool, path: int) -> Schema:
        self._grow(200 + 12 * path)
        if not isinstance(schema, dict):
            schema = {}
        if "$ref" in schema:
            return {"$ref": schema["$ref"]}
        if "const" in schema or schema.get("enum"):
            values = [schema["const"]] if "const" in schema else schema["enum"]
            self._grow(3 * len(encoded := json.dumps(values)))
            if '"$ref":' in encoded:
                raise Unsupported("a property named '$ref'")
            return {"enum": values}
        for key in ("anyOf", "oneOf", "allOf"):
            if key == "allOf" and len(schema.get(key, ())) > 1:
                raise Unsupported("'allOf' with several schemas")
            if options := [option for option in schema.get(key, ()) if option is not False]:
                rest = {name: value for name, value in schema.items() if name != key}
                return {"anyOf": [self.schema(_merged(rest, option), path + 16) for option in options]}
        kind = schema.get("type") or ("object" if "properties" in schema else list(TYPES))
        if not isinstance(kind, str):
            return {"anyOf": [self.schema(schema | {"type": each}, path + 16) for each in kind]}
        write = {
            "object": self._object,
            "array": self._array,
            "string": self._string,
            "integer": self._integer,
        }
        return {"type": kind} | (write[kind](schema, path) if kind in write else {})

    def _object(self, schema: Schema, path: int) -> Schema:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if "$ref" in properties:
            raise Unsupported("a property named '$ref'")
        if not properties and others is not False:
            return {} if others is True else {"additionalProperties": self.schema(others, path + 20)}
        safe = {
            name: self.schema(each, path + len(json.dumps(name)) + 4)
            for name, each in properties.items()
            if each is not False
        }
        return {"properties": safe, "required": required}

    def _array(self, schema: Schema, path: int) -> Schema:
        if schema.get("prefixItems"):
            return {"prefixItems": [self.schema(each, path + 12) for each in schema["prefixItems"]]}
        counts = _counts(schema, "Items")
        if "items" not in schema and not counts:
            return {}
        return {"items": self.schema(schema.get("items", {}), path + 8)} | counts

    def _string(self, schema: Schema, path: int) -> Schema:
        if "pattern" in schema:
            pattern = _pattern(read_pattern(schema["pattern"], self._budget, writing=True))
            self._grow(4 * len(pattern) + (2 * path + 30) * pattern.count("{"))
            return {"pattern": f"^({pattern})$"}
        if schema.get("format") in ("date", "time", "date-time", "uuid"):
            return {"format": schema["format"]}
        return _counts(schema, "Length")

    def _integer(self, schema: Schema, path: int) -> Schema:
        bounds = {key: schema[key] for key in BOUNDS if key in schema and abs(schema[key]) < 10**15}
        self._grow(2000 * len(bounds))
        return {key: int(bound) for key, bound in bounds.items() if bound == int(bound)}

    def _grow(self, size: int) -> None:
        self.size += size
        if self.size > _MAX_BUFFER:
            raise TooComplex


def _merged(schema: Schema, option: Any) -> Schema:
    if not isinstance(option, dict):
        return schema
    merged = schema | option
    if "properties" in schema and "properties" in option:
        merged["properties"] = schema["properties"] | option["properties"]
    if "required" in schema and "required" in option:
        merged["required"] = schema["required"] + option["required"]
    return merged


def _counts(schema: Schema, of: str) -> Schema:
    least = schema.get(f"min{of}", 0)
    if least > _MAX_COUNT:
        raise Unsupported(f"a 'min{of}' above {_MAX_COUNT}")
    if least > schema.get(f"max{of}", least):
        raise Unsupported(f"a 'min{of}' above its 'max{of}'")
    return {
        key: schema[key] for key in (f"min{of}", f"max{of}") if schema.get(key, _MAX_COUNT + 1) <= _MAX_COUNT
    }


def _pattern(form: Form) -> str:
    """A regex for the string's JSON encoding, made only of code-point classes, groups and counts."""
    if isinstance(form, Chars) and form.ranges:
        if plain := charsets.common(form.ranges, _UNESCAPED):
            return "[" + "".join(f"{_point(low)}-{_point(high)}" for low, high in plain) + "]"
        return _pattern(Exactly(chr(form.ranges[0][0])))
    if isinstance(form, Exactly):
        return "".join(f"[{_point(ord(each))}]" for each in json.dumps(form.text)[1:-1])
    if isinstance(form, Series):
        return "".join(map(_pattern, form.items))
    if isinstance(form, Either) and form.items:
        return f"({'|'.join(map(_pattern, form.items))})"
    if isinstance(form, Anchor) and form.at in ("start", "end"):
        return ""
    if isinstance(form, Repeat) and form.low <= _MAX_COUNT and not _may_be_empty(form.item):
        high = "" if form.high is None else min(form.high, _MAX_COUNT)
        return f"({_pattern(form.item)}){{{form.low},{high}}}"
    raise Unsupported(
        "a pattern with a look-ahead, a word boundary, a huge count or a repeat of optional text"
    )


def _may_be_empty(form: Form) -> bool:
    if isinstance(form, Series | Either):
        return (all if isinstance(form, Series) else any)(map(_may_be_empty, form.items))
    if isinstance(form, Repeat):
        return form.low == 0 or _may_be_empty(form.item)
    return not form.text if isinstance(form, Exactly) else not isinstance(form, Chars)


def _point(point: int) -> str:
    return f"\\x{point:02X}" if point < 0x80 else f"\\U{point:08X}"
