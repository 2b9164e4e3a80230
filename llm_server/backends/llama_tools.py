"""Tool schemas as llama-server can take them.

It makes its own grammar of them. It refuses some valid schemas, drops the whole grammar for a pattern with
`\\d`, and never returns from a minimum count above the maximum. What it cannot take is moved into the
description, where the model still reads it.
"""

from typing import Any

import msgspec

from llm_server.constraints.schema import TYPES, Schema

_DEFINITIONS = ("$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAX_COUNT = 1000
_RANGES = (
    ("minLength", "maxLength", 0, _MAX_COUNT),
    ("minItems", "maxItems", 0, _MAX_COUNT),
    ("minimum", "maximum", -(10**15), 10**15),
)


def safe_parameters(parameters: Schema) -> Schema:
    maps = [(key, parameters[key]) for key in _DEFINITIONS if isinstance(parameters.get(key), dict)]
    return _safe(parameters, {f"#/{key}/{name}" for key, names in maps for name in names})


def _safe(schema: Any, targets: set[str]) -> Schema:
    if not isinstance(schema, dict):
        return {}
    safe: Schema = {}
    moved: Schema = {}
    for key, value in schema.items():
        if key in ("properties", *_DEFINITIONS) and isinstance(value, dict):
            safe[key] = {name: _safe(each, targets) for name, each in value.items()}
        elif key in _LISTS and value and isinstance(value, list):
            safe[key] = [_safe(each, targets) for each in value]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            safe[key] = _safe(value, targets)
        else:
            (safe if _is_supported(key, value, schema, targets) else moved)[key] = value
    if moved:
        note = f"Schema: {msgspec.json.encode(moved).decode()}"
        safe["description"] = f"{safe.get('description') or ''} {note}".lstrip()
    return safe


def _is_supported(key: str, value: Any, schema: Schema, targets: set[str]) -> bool:
    if key == "type":
        return bool(value) and all(kind in TYPES for kind in (value if isinstance(value, list) else [value]))
    if key == "$ref":
        return isinstance(value, str) and value in targets
    if key in ("enum", "required"):
        return isinstance(value, list) and (key == "required" or bool(value))
    for low, high, least, most in _RANGES:
        if key in (low, high):
            bounds = [least, schema.get(low, least), schema.get(high, most), most]
            return all(type(bound) in (int, float) for bound in bounds) and bounds == sorted(bounds)
    return key not in ("pattern", "exclusiveMinimum", "exclusiveMaximum", "properties", *_LISTS)
