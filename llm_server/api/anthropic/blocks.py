"""Translates Anthropic's messages and content blocks into the gateway's messages."""

import itertools
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from llm_server.api.fields.content import ContentReader, arguments_text
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.generation import Image, Message, Role, ToolCall
from llm_server.prompt.history import ends_in_question
from llm_server.prompt.turns import joined

# Claude Code opens its system prompt with this line, which differs between requests and so would
# keep the engine from reusing any of the prompt.
_BILLING_LINE = "x-anthropic-billing-header:"
_ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}

# Blocks have no declared shape: a new type of block may give a known field any kind of value.
Block = dict[str, Any]
Content = str | tuple[Block | str, ...] | Block


class MessageParam(Struct, gc=False):
    role: str
    content: Content | None = None


def system_messages(system: Content, reader: ContentReader) -> list[Message]:
    messages = []
    for _, block in enumerate_yielding(_blocks(system)):
        first, *rest = reader.parts(block)
        if isinstance(first, str) and first.startswith(_BILLING_LINE):
            first = first.partition("\n")[2].lstrip("\n")
        if parts := joined([first, *rest]):
            messages.append(Message("system", parts))
    return messages


def messages_of(turns: Sequence[MessageParam], reader: ContentReader) -> list[Message]:
    """Merge consecutive messages of one role, as Anthropic does. Their tool results come first."""
    messages: list[Message] = []
    newest = len(turns) - 1 if ends_in_question([_last_role(turn) for turn in turns[-2:]]) else None
    for role, run in itertools.groupby(enumerate_yielding(turns), _role):
        earlier: list[Message] = []
        pieces: list[str | Image] = []
        has_image = False
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        results = len(messages)
        for index, turn in run:
            own: list[str | Image] = []
            for number, block in enumerate_yielding(_blocks(turn.content)):
                kind = _type(block)
                if kind == "tool_result" and role == "user":
                    messages.append(_result(block, reader))
                elif kind == "tool_use" and role == "assistant" and block.get("name"):
                    call_id = str(block.get("id") or f"toolu_{index}_{number}")
                    calls.append(ToolCall(call_id, str(block["name"]), arguments_text(block.get("input"))))
                elif kind in ("thinking", "redacted_thinking") and role == "assistant":
                    thoughts.append(reader.text(block.get("thinking") or ""))
                else:
                    param = f"messages[{index}].content[{number}]" if index == newest else ""
                    own += filter(None, reader.parts(block, param))
            if own and turn.role not in _ROLES:
                own.insert(0, f"[{turn.role[:60]}]\n")
            if own and has_image:  # kept apart, so that an image that was refused becomes history
                earlier.append(Message(role, joined(pieces)))
                pieces, has_image = [], False
            pieces += ["\n\n", *own] if pieces and own else own
            has_image |= role == "user" and any(isinstance(part, Image) for part in own)
        messages += earlier
        if pieces or len(messages) == results:
            messages.append(Message(role, joined(pieces), "", "".join(thoughts), tuple(calls)))
    return messages


def marks_cache(content: Content | None) -> bool:
    return isinstance(content, tuple) and any(
        isinstance(block, dict) and block.get("cache_control") for block in content
    )


def _blocks(content: object) -> Sequence[Any]:
    if isinstance(content, tuple | list):
        return content
    return () if content is None else (content,)


def _type(block: object) -> object:
    return block.get("type") if isinstance(block, dict) else "text"


def _role(numbered: tuple[int, MessageParam]) -> Role:
    return _ROLES.get(numbered[1].role, "user")


def _last_role(turn: MessageParam) -> str:
    return "tool" if any(_type(block) == "tool_result" for block in _blocks(turn.content)) else turn.role


def _result(block: Block, reader: ContentReader) -> Message:
    blocks = enumerate_yielding(_blocks(block.get("content")))
    parts = [part for _, inner in blocks for part in reader.parts(inner)]
    heading = "Error: " if block.get("is_error") else ""
    return Message("tool", joined([heading, *parts]), tool_call_id=str(block.get("tool_use_id") or ""))
