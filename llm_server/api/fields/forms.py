"""Constraints and tools, checked and named as the client spelled them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from llm_server.constraints import check_constraint, check_toolset
from llm_server.errors import invalid
from llm_server.generation import Constraint, Tool, Toolset

Schema = dict[str, Any] | str  # some clients send a schema as JSON text
ANY_OBJECT: Schema = {"type": "object"}


def json_constraint(schema: Schema | None, whitespace: str | None = None) -> Constraint | None:
    if not schema:
        return None
    source = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    return Constraint("json", source, whitespace)


def text_constraint(kind: Literal["regex", "grammar"], source: str | None) -> Constraint | None:
    return Constraint(kind, source) if source else None


def choice_constraint(choices: Sequence[str] | None) -> Constraint | None:
    return Constraint("choice", msgspec.json.encode(choices).decode()) if choices else None


def one_constraint(candidates: Mapping[str, Constraint | None]) -> Constraint | None:
    """The constraint that these fields give, if any. The same one in two fields counts once."""
    given = {constraint: param for param, constraint in reversed(list(candidates.items())) if constraint}
    if not given:
        return None
    constraint, param = given.popitem()
    if given:
        other = given.popitem()[1]
        raise invalid(f"'{param}' and '{other}' both constrain the reply. Give only one.", other)
    check_constraint(constraint, param)
    return constraint


def allowed_tools(tools: Sequence[Tool], names: set[str]) -> list[Tool]:
    """The tools that `tool_choice` allows by name."""
    if unknown := names - {tool.name for tool in tools}:
        problem = f"'tool_choice' names {min(unknown)[:140]!r}, which is not among the tools."
        raise invalid(problem, "tool_choice")
    return [tool for tool in tools if tool.name in names]


def toolset_of(
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"] = "auto",
    named: str = "",
    parallel: bool = True,
    param: str = "tools",
) -> Toolset | None:
    if not tools:
        if choice == "required":
            raise invalid("'tool_choice' demands a call, but there are no 'tools'.", "tool_choice")
        return None
    by_name = {tool.name: tool for tool in tools}
    # A repeat counts once. A different tool of the same name stays, for the check to refuse.
    tools = [*by_name.values(), *[tool for tool in tools if tool != by_name[tool.name]]]
    toolset = Toolset(tuple(tools), choice, named, parallel)
    check_toolset(toolset, param)
    return toolset
