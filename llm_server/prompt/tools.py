"""Tool calls on a model whose template has none, and the last check of every constrained reply."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from llm_server.constraints import tool_constraint, verify, verify_arguments
from llm_server.constraints.envelope import ANSWER, CALLS, answer_kind
from llm_server.errors import GatewayError
from llm_server.generation import (
    Call,
    Constraint,
    Event,
    Finish,
    Image,
    Message,
    Text,
    Tool,
    ToolCall,
    ToolCallPart,
    Toolset,
    Work,
    collect,
)
from llm_server.prompt.tools_reader import EnvelopeReader

_RESULT = "tool_response"
# Without this a small model makes the same call again.
_AFTER_RESULTS = f'\nIf that is enough, reply {{"{ANSWER}": ...}}'
_MARKERS = re.compile(rf'<(?=/?\s{{0,8}}{_RESULT})|"(?={CALLS}"\s{{0,8}}:\s{{0,8}}\[)', re.IGNORECASE)


def describe_tools(toolset: Toolset) -> str:
    """The same for "auto" and "required", so that a change of choice keeps the engine's prefix."""
    if toolset.choice == "none":
        return ""
    tools = [
        _json({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
        for tool in toolset.tools
    ]
    return "\n".join(
        [
            "You have these tools:",
            *map(_defused, tools),
            f'To call tools, reply {{"{CALLS}": [{{"name": ..., "arguments": {{...}}}}]}}',
            f"Otherwise reply in JSON with the key {ANSWER}.",
        ]
    )


def flatten(messages: Sequence[Message], *, remind: bool = True) -> tuple[Message, ...]:
    """Calls become the text that the model wrote for them, and each run of results one user turn.

    `remind` follows results with how to answer, so it is for prompts that describe tools.
    """
    flat: list[Message] = []
    names: dict[str, str] = {}
    results: list[str | Image] = []
    for index, message in enumerate(messages):
        parts = [_defused(part) if isinstance(part, str) else part for part in message.parts]
        if message.role == "tool":
            name = _defused(_json(names.get(message.tool_call_id, message.name)))
            results += ["\n" * bool(results), f"<{_RESULT} name={name}>\n", *parts, f"\n</{_RESULT}>"]
            if index + 1 == len(messages) or messages[index + 1].role != "tool":
                flat.append(Message("user", _joined([*results, _AFTER_RESULTS * remind])))
                results = []
        elif message.tool_calls:
            names.update({call.id: call.name for call in message.tool_calls})
            written = f'{{"{CALLS}": [{", ".join(map(_written, message.tool_calls))}]}}'
            parts = [*parts, "\n", written] if parts else [written]
            flat.append(replace(message, parts=_joined(parts), tool_calls=()))
        else:
            flat.append(replace(message, parts=tuple(parts)))
    return tuple(flat)


def call_constraint(toolset: Toolset, otherwise: Constraint | None) -> Constraint | None:
    """`otherwise` is the caller's own constraint, which then holds for an answer."""
    return otherwise if toolset.choice == "none" else tool_constraint(toolset, otherwise)


def read_calls(events: Iterator[Event], call: Call, work: Work) -> Iterator[Event]:
    """Turns a reply to described tools into calls or an answer, as it streams, and checks it."""
    if call.constraint is None or not _is_described(work):
        return events
    return _read(events, call.constraint)


def checked(events: Iterator[Event], call: Call, work: Work) -> Iterator[Event]:
    """Raises in place of the Finish of a reply that breaks its constraint, `tool_choice` or a strict tool."""
    if (call.constraint is None and call.toolset is None) or _is_described(work):
        return events
    return _checked(events, call.constraint, call.toolset)


def _is_described(work: Work) -> bool:
    return work.described_tools is not None and work.described_tools.choice != "none"


def _read(events: Iterator[Event], constraint: Constraint) -> Iterator[Event]:
    reader = EnvelopeReader(json_answer=answer_kind(constraint) == "json")
    pieces: list[str] = []
    for event in events:
        if isinstance(event, Text):
            pieces.append(event.text)
            yield from reader.feed(event)
        elif isinstance(event, Finish) and event.reason != "length":
            verify(constraint, "".join(pieces))
            yield Finish("tool_calls", choice=event.choice) if reader.calls else event
        else:
            yield event


def _checked(
    events: Iterator[Event], constraint: Constraint | None, toolset: Toolset | None
) -> Iterator[Event]:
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
        elif isinstance(event, Finish) and event.reason != "length":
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
    """Other tools' arguments pass as they are: agents tell the model what was wrong, and it tries again."""
    if strict := {tool.name: tool for tool in tools if tool.strict}:
        for call in collect(parts).choices[0].tool_calls:
            if call.name in strict:
                verify_arguments(strict[call.name], call.arguments)


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _written(call: ToolCall) -> str:
    arguments = call.arguments.strip() or "{}"
    try:
        msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        arguments = _json(arguments)  # as it stands, it could close this call and open another
    return _defused(f'{{"name": {_json(call.name)}, "arguments": {arguments}}}')


def _defused(text: str) -> str:
    """Breaks the markers of calls and results with a zero-width space, so that they stay text."""
    return _MARKERS.sub("\\g<0>\u200b", text)


def _joined(parts: Sequence[str | Image]) -> tuple[str | Image, ...]:
    joined: list[str | Image] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        items = list(run)
        joined += ["".join(map(str, items))] if is_text else items
    return tuple(joined)
