"""Which JSON schemas vLLM can be trusted with. It refuses some keywords and silently ignores others."""

from llm_server.constraints.schema import BOUNDS, Schema

_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
    | {"minLength", "maxLength", *BOUNDS}
)
# It reads nothing that stands beside one of these.
_SOLE_KEYWORDS = frozenset({"$ref", "anyOf", "enum", "const"})


def is_plain(schema: Schema | bool) -> bool:
    """Whether vLLM enforces all of a schema that `constraints.to_schema` gave."""
    if not isinstance(schema, dict):
        return schema
    keywords = schema.keys() - {"$defs"}
    if keywords & _SOLE_KEYWORDS:
        names = "enum" in schema and all(isinstance(value, str) for value in schema["enum"])
        plain = len(keywords) == 1 or (names and keywords == {"enum", "type"} and schema["type"] == "string")
    else:
        plain = keywords <= _KEYWORDS and ("type" in schema or not keywords)
    properties = schema.get("properties", {})
    inner = [*properties.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    inner += [schema.get("items", True), schema.get("additionalProperties") or True]
    return plain and properties.keys() >= {*schema.get("required", ())} and all(map(is_plain, inner))
