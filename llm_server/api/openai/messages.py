"""A chat's messages, from OpenAI's form."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_server.api.fields.content import image_of
from llm_server.api.fields.reading import paced
from llm_server.errors import missing, unsupported
from llm_server.generation import Image, Message, Role, ToolCall
from llm_server.prompt.turns import joined

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


# These hold no cycles. Without gc=False, a long history would set off one collection after another.
class ImageUrl(Struct, gc=False):
    url: str


class Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class Called(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct, gc=False):
    id: str | None = None
    function: Called | None = None


class ChatMessage(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | tuple[Part | str, ...] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: tuple[PastCall, ...] | Literal[""] | None = None
    tool_call_id: str | None = None
    function_call: Called | Literal[""] | None = None
    audio: Any = None


def messages_of(given: Sequence[ChatMessage]) -> tuple[Message, ...]:
    messages = []
    last_call = ""  # the legacy `function` role names no call: it answers the latest
    for index, each in paced(given):
        if each.audio:
            raise unsupported(f"messages[{index}].audio", "the models here take no audio")
        role, content = _ROLES[each.role], each.content or each.refusal or ()
        parts = (content,) if isinstance(content, str) else _parts(content, index)
        if role == "assistant":
            calls = _calls(each, index) if each.tool_calls or each.function_call else ()
            last_call = calls[-1].id if calls else ""
            reasoning = each.reasoning_content or (each.reasoning if isinstance(each.reasoning, str) else "")
            messages.append(Message(role, parts, each.name or "", reasoning, calls))
        else:
            answers = each.tool_call_id or last_call if role == "tool" else ""
            messages.append(Message(role, parts, each.name or "", tool_call_id=answers))
    return tuple(messages)


def _parts(content: Sequence[Part | str], index: int) -> tuple[str | Image, ...]:
    pieces: list[str | Image] = []
    for number, part in paced(content):
        if isinstance(part, str):
            pieces.append(part)
        elif part.type in ("text", "refusal"):
            pieces.append(part.text or part.refusal or "")
        elif part.type == "image_url":
            url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url or ""
            pieces.append(image_of(url, f"messages[{index}].content[{number}].image_url"))
        else:
            why = f"a part is 'text' or 'image_url', not {part.type[:40]!r}"
            raise unsupported(f"messages[{index}].content[{number}]", why)
    return joined(pieces)


def _calls(message: ChatMessage, index: int) -> tuple[ToolCall, ...]:
    if not message.tool_calls and message.function_call == Called():
        return ()
    calls = []
    for number, call in paced(message.tool_calls or [PastCall(function=message.function_call or None)]):
        if not call.function or not call.function.name:
            field = f"tool_calls[{number}].function" if message.tool_calls else "function_call"
            raise missing(f"messages[{index}].{field}.name")
        arguments = call.function.arguments or {}
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        calls.append(ToolCall(call.id or f"call_{index}_{number}", call.function.name, text))
    return tuple(calls)
