"""Items: the full form in which they are stored and listed, and the messages that they amount to."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_server.api.fields.content import image_of
from llm_server.api.fields.reading import paced
from llm_server.api.responses.tools import CUSTOM_FIELD, flat_name
from llm_server.errors import invalid, missing, unsupported
from llm_server.generation import Image, Message, ToolCall
from llm_server.prompt.turns import joined

Item = dict[str, Any]

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}


class Part(Struct, gc=False):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


Content = str | tuple[Part, ...] | None


class GivenItem(Struct, gc=False):
    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content = None


def item_id(kind: str, response: str, index: int, *, given: bool = False) -> str:
    """An item's id names its response, so a reference to it needs no index."""
    return f"{_PREFIXES[kind]}_{response.removeprefix('resp_')}{given:d}{index:02x}"


def origin_of(item: str) -> tuple[str, bool]:
    """The response that an item's id names, and whether the item was given to it."""
    digits = item.partition("_")[2]
    return f"resp_{digits[:32]}", digits[32:33] == "1"


def items_of(given: Sequence[GivenItem], response: str, look_up: Callable[[str, str], Item]) -> list[Item]:
    """`look_up` takes a reference's id and the name of its field."""
    items, ids = [], set()
    for index, each in paced(given):
        param = f"input[{index}]"
        kind = each.type or ("item_reference" if each.id and not (each.role or each.content) else "message")
        if kind == "item_reference":
            item = dict(look_up(_required(each.id, param, "id"), param))
        else:
            item = {"type": kind, "id": each.id, "status": "completed"} | _fields(kind, each, param)
        # A list of items is paged by id, and some clients give all of theirs the same one.
        if not item["id"] or item["id"] in ids:
            item["id"] = item_id(item["type"], response, index, given=True)
        ids.add(item["id"])
        items.append(item)
    return items


def messages_of(items: Sequence[Item], instructions: str) -> tuple[Message, ...]:
    messages = [Message.of("system", instructions)] if instructions else []
    turn: list[Item] = []  # the assistant's reasoning, text and calls, which engines take as one message
    calls: set[str] = set()
    said = called = False
    for _, item in paced(items):
        kind = item["type"]
        is_call = kind.endswith("_call")
        assistants = is_call or kind == "reasoning" or item.get("role") == "assistant"
        if not assistants or (said and not called and not is_call):
            messages += [_assistant(turn)] if said or called else []
            turn, said, called = [], False, False
        if assistants:
            turn.append(item)
            said, called = said or kind == "message", called or is_call
            if is_call:
                calls.add(item["call_id"])
        elif kind == "message":
            messages.append(Message("user" if item["role"] == "user" else "system", _pieces(item["content"])))
        elif item["call_id"] in calls:
            messages.append(Message("tool", _pieces(item["output"]), tool_call_id=item["call_id"]))
        else:
            problem = f"No call with the call_id {item['call_id'][:100]!r} comes before its output"
            raise invalid(f"{problem}. Send the call too, or 'previous_response_id'.", "input")
    return (*messages, _assistant(turn)) if said or called else tuple(messages)


def _fields(kind: str, given: GivenItem, param: str) -> Item:
    if kind == "message":
        role = _required(given.role, param, "role")
        text = "output_text" if role == "assistant" else "input_text"
        return {"role": role, "content": _parts(given.content, text, f"{param}.content")}
    if kind == "reasoning":
        return {
            "summary": _parts(given.summary, "summary_text", f"{param}.summary"),
            "content": _parts(given.content, "reasoning_text", f"{param}.content"),
        }
    if kind not in _PREFIXES:
        raise unsupported(f"{param}.type", f"this server takes no items of the type {kind[:60]!r}")
    fields: Item = {"call_id": _required(given.call_id, param, "call_id")}
    if kind.endswith("_output"):
        output = given.output or ""
        parts = output if isinstance(output, str) else _parts(output, "input_text", f"{param}.output")
        return fields | {"output": parts}
    fields["name"] = _required(given.name, param, "name")
    if given.namespace:
        fields["namespace"] = given.namespace
    if kind == "function_call":
        return fields | {"arguments": given.arguments or "{}"}
    return fields | {"input": given.input or ""}


def _parts(content: Content, text: str, param: str) -> list[Item]:
    """`text` is what a text part is called in this place."""
    parts: list[Item] = []
    for index, part in paced([Part(text=content)] if isinstance(content, str) else content or ()):
        if part.type in ("input_text", "output_text", "text", "refusal", "summary_text", "reasoning_text"):
            parts.append({"type": text, "text": part.text or part.refusal or ""})
            if text == "output_text":
                parts[-1]["annotations"] = []
        elif part.type == "input_image" and text == "input_text":
            image = image_of(part.image_url or "", f"{param}[{index}].image_url")
            parts.append({"type": part.type, "image_url": image.url, "detail": part.detail or "auto"})
        else:
            raise unsupported(f"{param}[{index}]", f"this server takes no {part.type[:60]!r} part there")
    return parts


def _pieces(content: str | Sequence[Item]) -> tuple[str | Image, ...]:
    if isinstance(content, str):
        return joined([content])
    return joined([part["text"] if "text" in part else Image(part["image_url"]) for part in content])


def _assistant(turn: Sequence[Item]) -> Message:
    said, thought, calls = [], [], []
    for item in turn:
        if item["type"] == "message":
            said += item["content"]
        elif item["type"] == "reasoning":
            thought += [part["text"] for part in item["content"] or item["summary"]]
        else:
            arguments = item.get("arguments", "{}")
            if "input" in item:
                arguments = msgspec.json.encode({CUSTOM_FIELD: item["input"]}).decode()
            calls.append(ToolCall(item["call_id"], flat_name(item.get("namespace"), item["name"]), arguments))
    return Message("assistant", _pieces(said), reasoning="".join(thought), tool_calls=tuple(calls))


def _required(value: str | None, item: str, field: str) -> str:
    if not value:
        raise missing(f"{item}.{field}")
    return value
