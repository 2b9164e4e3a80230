"""A chat's messages, from OpenAI's form."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from llm_server.api.fields.content import ContentReader, arguments_text
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.generation import Image, Message, Role, ToolCall
from llm_server.prompt.history import ends_in_question
from llm_server.prompt.turns import joined

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}


# Decoded JSON has no cycles. gc=False keeps a long history from triggering many garbage collections.
class ChatMessage(Struct, gc=False):
    role: str
    content: str | tuple[Any, ...] | dict[str, Any] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: tuple[dict[str, Any], ...] | Literal[""] | None = None
    tool_call_id: str | int | None = None
    function_call: dict[str, Any] | Literal[""] | None = None
    audio: dict[str, Any] | Literal[""] | None = None


def messages_of(given: Sequence[ChatMessage], reader: ContentReader) -> tuple[Message, ...]:
    messages = []
    for index, each in enumerate_yielding(given):
        role = _ROLES.get(each.role)
        content = each.content or each.refusal or ()
        parts = (content,) if isinstance(content, str) else _parts(given, index, reader)
        if each.audio:
            parts = joined([*parts, reader.part(each.audio | {"type": "audio"})])
        if role == "assistant":
            messages.append(_assistant(each, parts, index, reader))
        elif role:
            answers = str(each.tool_call_id or "") if role == "tool" else ""
            if role == "tool" and not answers and messages and len(messages[-1].tool_calls) == 1:
                answers = messages[-1].tool_calls[0].id  # the older `function` role names no call
            messages.append(Message(role, parts, each.name or "", tool_call_id=answers))
        else:  # a template would reject the role, drop the message, or write the role as markup
            messages.append(Message("user", joined([f"[{each.role[:60]}]\n", *parts]), each.name or ""))
    return tuple(messages)


def _parts(given: Sequence[ChatMessage], index: int, reader: ContentReader) -> tuple[str | Image, ...]:
    content = given[index].content or ()
    is_newest = index == len(given) - 1 and ends_in_question([_ROLES.get(m.role, "") for m in given[-2:]])
    return joined(
        [
            reader.part(part, f"messages[{index}].content[{number}]" if is_newest else "")
            for number, part in enumerate_yielding(content if isinstance(content, tuple) else [content])
        ]
    )


def _assistant(
    given: ChatMessage, parts: tuple[str | Image, ...], index: int, reader: ContentReader
) -> Message:
    calls, others = [], []
    entries = given.tool_calls or ([{"function": given.function_call}] if given.function_call else ())
    for number, entry in enumerate_yielding(entries):
        if call := _call(entry, f"call_{index}_{number}"):
            calls.append(call)
        else:  # a hosted tool's call, or one that was cut off before its name
            others.append(reader.text(entry))
    thoughts = given.reasoning_content or given.reasoning
    if others:
        parts = joined([*parts, "\n" * bool(parts and any(others)), *others])
    return Message(
        "assistant", parts, given.name or "", reader.text(thoughts) if thoughts else "", tuple(calls)
    )


def _call(entry: dict[str, Any], default_id: str) -> ToolCall | None:
    called = entry.get("function") or entry.get("custom")
    if not isinstance(called, dict) or not called.get("name"):
        return None
    arguments = {"input": called["input"]} if "input" in called else called.get("arguments")
    return ToolCall(str(entry.get("id") or default_id), str(called["name"]), arguments_text(arguments))
