"""Writes tools, calls and results into the prompt of a model whose template has no tools."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from llm_server.constraints import tool_constraint
from llm_server.constraints.envelope import ANSWER, CALLS
from llm_server.generation import Constraint, Image, Message, ToolCall, Toolset
from llm_server.prompt.turns import joined, merged

_RESULT = "tool_response"
# Without this a small model makes the same call again.
_AFTER_RESULTS = f'\nIf that is enough, reply {{"{ANSWER}": ...}}'
_KEY_START, _KEY_END = CALLS.split("_")
# The key is broken at its underscore: after a quotation mark, a break would look like a string's own start.
_MARKERS = re.compile(
    rf'<(?=/?\s{{0,8}}{_RESULT})|"{_KEY_START}_(?={_KEY_END}"\s{{0,8}}:\s{{0,8}}\[)', re.IGNORECASE
)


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
            *map(escape_markers, tools),
            f'To call tools, reply {{"{CALLS}": [{{"name": ..., "arguments": {{...}}}}]}}',
            f"Otherwise reply in JSON with the key {ANSWER}.",
        ]
    )


def with_description(messages: Sequence[Message], description: str) -> list[Message]:
    """Append the tools' description to the leading system text, so a change of tools keeps that prefix."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    last = merged([*leading[-1:], Message.of("system", description)])
    return [*leading[:-1], last, *messages[len(leading) :]]


def flatten(messages: Sequence[Message], *, remind: bool = True) -> tuple[Message, ...]:
    """Calls become the text that the model wrote for them, and each run of results one user turn.

    `remind` adds a hint on how to answer after the results. Set it if the prompt describes tools.
    """
    flat: list[Message] = []
    names: dict[str, str] = {}
    results: list[str | Image] = []
    for index, message in enumerate(messages):
        parts = [escape_markers(part) if isinstance(part, str) else part for part in message.parts]
        if message.role == "tool":
            name = escape_markers(_json(names.get(message.tool_call_id, message.name)))
            results += ["\n" * bool(results), f"<{_RESULT} name={name}>\n", *parts, f"\n</{_RESULT}>"]
            if index + 1 == len(messages) or messages[index + 1].role != "tool":
                flat.append(Message("user", joined([*results, _AFTER_RESULTS * remind])))
                results = []
        elif message.tool_calls:
            names.update({call.id: call.name for call in message.tool_calls})
            written = f'{{"{CALLS}": [{", ".join(map(_written, message.tool_calls))}]}}'
            parts = [*parts, "\n", written] if parts else [written]
            flat.append(replace(message, parts=joined(parts), tool_calls=()))
        else:
            flat.append(replace(message, parts=tuple(parts)))
    return tuple(flat)


def call_constraint(toolset: Toolset, otherwise: Constraint | None) -> Constraint | None:
    """`otherwise` is the caller's own constraint, which then holds for an answer."""
    return otherwise if toolset.choice == "none" else tool_constraint(toolset, otherwise)


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _written(call: ToolCall) -> str:
    arguments = call.arguments.strip() or "{}"
    try:
        msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        arguments = _json(arguments)  # quote invalid JSON, which could close this call and open another
    return escape_markers(f'{{"name": {_json(call.name)}, "arguments": {arguments}}}')


def escape_markers(text: str) -> str:
    """Breaks the markers of calls and results with a zero-width space, so that they stay text."""
    return _MARKERS.sub("\\g<0>\u200b", text)
