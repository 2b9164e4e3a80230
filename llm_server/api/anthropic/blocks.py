"""A conversation, from Anthropic's turns of content blocks."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_server.api.fields.content import image_of
from llm_server.api.fields.reading import paced
from llm_server.errors import invalid, missing, unsupported
from llm_server.generation import Image, Message, Role, ToolCall
from llm_server.prompt.turns import joined

# Claude Code opens its system prompt with this line, which differs between requests and so would
# keep the engine from reusing any of the prompt.
_BILLING_LINE = "x-anthropic-billing-header:"


class Source(Struct, gc=False):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | tuple[Block, ...] | None" = None


class Block(Struct, gc=False):
    """The fields of every kind of block, so that an unknown kind gets an error that names it."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | tuple[Block, ...] | dict[str, Any] | None" = None
    is_error: bool | None = None
    cache_control: dict[str, Any] | None = None


Content = str | tuple[Block, ...]


class Turn(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None


def system_messages(system: Content) -> list[Message]:
    messages = []
    for index, block in paced(_blocks(system)):
        if block.text and block.text.startswith(_BILLING_LINE):
            block = Block(block.type, block.text.partition("\n")[2].lstrip("\n"))
        if parts := joined(_parts(block, f"system[{index}]")):
            messages.append(Message("system", parts))
    return messages


def messages_of(turns: Sequence[Turn]) -> list[Message]:
    """As at Anthropic, turns of one role in a row are one turn. Its tool results come first."""
    messages: list[Message] = []
    role: Role
    for role, run in itertools.groupby(paced(turns), lambda numbered: numbered[1].role):
        pieces: list[str | Image] = []
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        results = len(messages)
        for index, turn in run:
            own: list[str | Image] = []
            for number, block in paced(_blocks(turn.content)):
                param = f"messages[{index}].content[{number}]"
                if block.type == "tool_result" and role == "user":
                    messages.append(_result(block, param))
                elif block.type == "tool_use" and role == "assistant":
                    calls.append(_call(block, param))
                elif block.type in ("thinking", "redacted_thinking") and role == "assistant":
                    thoughts.append(block.thinking or "")
                else:
                    own += filter(None, _parts(block, param))
            pieces += ["\n\n", *own] if pieces and own else own
        if pieces or len(messages) == results:
            messages.append(Message(role, joined(pieces), "", "".join(thoughts), tuple(calls)))
    return messages


def marks_cache(content: Content | None) -> bool:
    return isinstance(content, tuple) and any(block.cache_control for block in content)


def _blocks(content: Content | None) -> Sequence[Block]:
    return (Block("text", content),) if isinstance(content, str) else content or ()


def _parts(block: Block, param: str) -> list[str | Image]:
    source = block.source
    if block.type == "text":
        return [block.text or ""]
    if block.type not in ("image", "document"):
        raise unsupported(param, f"a block of type {block.type[:60]!r} has no meaning here")
    if not isinstance(source, Source):
        raise missing(f"{param}.source")
    param += ".source"
    if block.type == "image":
        if source.type != "base64":
            raise unsupported(param, "this server fetches nothing, so send the image as base64")
        return [image_of(f"data:{source.media_type};base64,{source.data or ''}", param)]
    if source.type not in ("text", "content"):
        raise unsupported(param, "the models here read no files, so send the document's text")
    heading = [f"{line}\n" for line in (block.title, block.context) if line]
    return [*heading, *_inner(source.data or source.content, param), "\n\n"]


def _inner(content: Content | None, param: str) -> list[str | Image]:
    blocks = paced(_blocks(content))
    return [part for number, block in blocks for part in _parts(block, f"{param}.content[{number}]")]


def _call(block: Block, param: str) -> ToolCall:
    if not (block.id and block.name):
        raise invalid(f"'{param}' needs an 'id' and a 'name'.", param, "missing_required_parameter")
    return ToolCall(block.id, block.name, msgspec.json.encode(block.input or {}).decode())


def _result(block: Block, param: str) -> Message:
    if not block.tool_use_id:
        raise invalid(f"'{param}' needs a 'tool_use_id'.", param, "missing_required_parameter")
    if block.content and isinstance(block.content, dict):
        raise invalid(f"'{param}.content' must be text or a list of blocks.", f"{param}.content")
    parts = [] if isinstance(block.content, dict) else _inner(block.content, param)
    return Message(
        "tool", joined(["Error: " if block.is_error else "", *parts]), tool_call_id=block.tool_use_id
    )
