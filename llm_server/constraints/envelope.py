"""The envelope: the JSON object, of tool calls or an answer, that a model without native tools writes.

It is a plain JSON schema, since that is the only constraint that every engine takes.
"""

from typing import Any

import msgspec

from llm_server.constraints.limits import Budget, Unsupported
from llm_server.constraints.schema import Schema, read_schema
from llm_server.generation import Constraint, Tool, Toolset

CALLS, ANSWER = "tool_calls", "final_answer"  # with a plain "answer", the starter model never calls a tool
MAX_CALLS = 16  # in one reply, so that a small model cannot repeat a call until its tokens run out
_MARK = "x-answer"


def arguments_schema(tool: Tool, budget: Budget, prefix: str = "d") -> Schema:
    schema = read_schema(tool.parameters, budget, lenient=True, prefix=prefix)
    if schema.get("type") not in (None, "object") and "object" not in schema["type"]:
        raise Unsupported("its parameters must be of type 'object'")
    if not schema.keys() - {"type"} and not tool.parameters.keys() & {"type"}:
        schema["properties"] = {}  # a tool with no parameters
    return {**schema, "type": "object"}


def envelope(toolset: Toolset, otherwise: Constraint | None, budget: Budget) -> Constraint:
    definitions: Schema = {}

    def hoisted(schema: Schema) -> Schema:
        definitions.update(schema.pop("$defs", {}))
        return schema

    calls = [
        _object(name={"const": tool.name}, arguments=hoisted(arguments_schema(tool, budget, f"t{number}d")))
        for number, tool in enumerate(toolset.tools)
        if toolset.named in ("", tool.name)
    ]
    most = MAX_CALLS if toolset.parallel and not toolset.named else 1
    call = calls[0] if len(calls) == 1 else {"anyOf": calls}
    schema = _object(**{CALLS: {"type": "array", "items": call, "minItems": 1, "maxItems": most}})
    if toolset.choice == "auto":
        schema = {"anyOf": [schema, _object(**{ANSWER: hoisted(_answer(otherwise, budget))})]}
    schema = {_MARK: otherwise.kind if otherwise else "text", "type": "object", **schema}
    if definitions:
        schema["$defs"] = definitions
    whitespace = otherwise.whitespace if otherwise else None
    return Constraint(
        "json", msgspec.json.encode(schema).decode(), " ?" if whitespace is None else whitespace
    )


def answer_kind(constraint: Constraint) -> str | None:
    """For an envelope, "text" or the kind of constraint on its answer. None for any other constraint."""
    start = f'{{"{_MARK}":"'
    if constraint.kind != "json" or not constraint.source.startswith(start):
        return None
    return constraint.source[len(start) : len(start) + 10].partition('"')[0]


def _object(**properties: Any) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _answer(constraint: Constraint | None, budget: Budget) -> Schema:
    if constraint is None:
        return {"type": "string"}
    if constraint.kind == "regex":
        return {"type": "string", "pattern": f"^(?:{constraint.source})$"}
    if constraint.kind == "choice":
        return {"enum": msgspec.json.decode(constraint.source)}
    if constraint.kind == "json":
        return read_schema(msgspec.json.decode(constraint.source), budget)
    raise Unsupported("this model cannot take tools together with a GBNF grammar; use a schema or a regex")
