"""Verifies a finished reply against its constraint and its native tools."""

from collections.abc import Iterator, Sequence

from llm_server.constraints import verify, verify_arguments
from llm_server.errors import GatewayError
from llm_server.generation import (
    CUT_SHORT,
    Constraint,
    Event,
    Finish,
    Text,
    Tool,
    ToolCallPart,
    Toolset,
    collect,
)


def checked(
    events: Iterator[Event], constraint: Constraint | None, toolset: Toolset | None
) -> Iterator[Event]:
    """Raises in place of the Finish of a reply that breaks its constraint, `tool_choice` or a strict tool."""
    pieces: list[str] = []
    parts: list[ToolCallPart] = []
    for event in events:
        if isinstance(event, Text):
            pieces.append(event.text)
        elif isinstance(event, ToolCallPart):
            if toolset and event.index and not toolset.parallel:
                continue
            if toolset and event.name and (toolset.choice == "none" or toolset.named not in ("", event.name)):
                raise GatewayError(
                    502, "tool_choice_violated", "The model called a tool that 'tool_choice' bars."
                )
            parts.append(event)
        elif isinstance(event, Finish) and event.reason not in CUT_SHORT:
            if parts:
                _check_strict(parts, toolset.tools if toolset else ())
                event = Finish("tool_calls", choice=event.choice)
            elif toolset and toolset.choice == "required":
                message = "The model called no tool, though 'tool_choice' requires one."
                raise GatewayError(502, "tool_choice_violated", message)
            elif constraint:
                verify(constraint, "".join(pieces))
        yield event


def _check_strict(parts: list[ToolCallPart], tools: Sequence[Tool]) -> None:
    """Check strict tools only. For others, an agent reports bad arguments and the model tries again."""
    if strict := {tool.name: tool for tool in tools if tool.strict}:
        for call in collect(parts).choices[0].tool_calls:
            if call.name in strict:
                verify_arguments(strict[call.name], call.arguments)
