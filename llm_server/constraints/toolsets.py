"""Validates a request's tools, and builds the constraint for tools that are described in the prompt."""

import re

import msgspec

from llm_server.constraints.envelope import arguments_schema, envelope
from llm_server.constraints.limits import MAX_SOURCE, Budget, Recent, TooComplex, Unsupported
from llm_server.constraints.refusals import reason, refusing
from llm_server.constraints.translation import grammar_of
from llm_server.errors import invalid
from llm_server.generation import Constraint, Toolset

_TOOL_NAME = re.compile(r"[\w .:/-]{1,128}")

_envelopes: Recent[Constraint] = Recent(lambda constraint: len(constraint.source))
_toolsets: Recent[None] = Recent(lambda _: 0)


def check_toolset(toolset: Toolset, param: str) -> None:
    """Raises a 400 for tools that no model could call. It holds for native and described tools alike."""
    key = msgspec.json.encode((toolset.tools, toolset.named))
    if len(key) > MAX_SOURCE:
        raise invalid(f"The tools may take at most {MAX_SOURCE:,} bytes together.", param)
    with refusing(param):
        _toolsets.get(key, len(key), lambda: _check_tools(toolset, param))


def tool_constraint(toolset: Toolset, otherwise: Constraint | None) -> Constraint:
    """Constrain a reply to calls of these tools or, with "auto", also to an answer that fits `otherwise`."""

    def make() -> Constraint:
        constraint = envelope(toolset, otherwise, Budget())
        grammar_of(constraint)
        return constraint

    key = msgspec.json.encode((toolset, otherwise))
    with refusing("tools"):
        return _envelopes.get(key, len(key), make)


def _check_tools(toolset: Toolset, param: str) -> None:
    names: set[str] = set()
    budget = Budget()
    for tool in toolset.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise invalid(
                f"The tool name {tool.name[:140]!r} must be 1 to 128 letters, digits, spaces or _-.:/", param
            )
        if tool.name in names:
            raise invalid(f"Two tools are named '{tool.name}'.", param)
        names.add(tool.name)
        try:
            arguments_schema(tool, budget)
        except (Unsupported, TooComplex, RecursionError) as error:
            raise Unsupported(f"in the tool '{tool.name}', {reason(error)}") from None
    if toolset.named and toolset.named not in names:
        raise invalid(
            f"'tool_choice' names {toolset.named[:140]!r}, which is not among the tools.", "tool_choice"
        )
