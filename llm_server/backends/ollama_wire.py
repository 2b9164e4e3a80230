"""Ollama's own formats for messages and for the lines of a reply."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from llm_server.backends import failures
from llm_server.backends.contract import StreamedError
from llm_server.backends.openai_reply import TokenOdds, finish_reason
from llm_server.errors import invalid
from llm_server.generation import (
    Call,
    Done,
    Event,
    Finish,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolCallPart,
    Usage,
    new_id,
)


def conversation(messages: Sequence[Message]) -> list[dict[str, Any]]:
    names: dict[str, str] = {}
    entries = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.text}
        if images := [part.url.partition(",")[2] for part in message.parts if not isinstance(part, str)]:
            entry["images"] = images
        if message.reasoning:
            entry["thinking"] = message.reasoning
        if message.tool_calls:
            names |= {made.id: made.name for made in message.tool_calls}
            entry["tool_calls"] = [_made(made) for made in message.tool_calls]
        if called := message.tool_call_id:
            entry |= {"tool_call_id": called, "tool_name": names.get(called, message.name)}
        entries.append(entry)
    return entries


def _made(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        raise invalid(
            f"The arguments of the tool call {call.id!r} are not a JSON object.", "messages"
        ) from None
    return {"id": call.id, "function": {"name": call.name, "arguments": arguments}}


class _Function(Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _Made(Struct):
    function: _Function
    id: str = ""


class _Said(Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Made] | None = None


class _Line(Struct, gc=False):
    response: str = ""
    thinking: str = ""
    message: _Said | None = None
    logprobs: list[TokenOdds] | None = None
    done: bool = False
    done_reason: str = "stop"
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_decode = msgspec.json.Decoder(_Line).decode


def read_lines(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    calls = 0
    for payload in stream:
        line = _decode(payload)
        if line.error:
            raise StreamedError(payload)
        said = line.message or _Said(line.response, line.thinking)
        if said.thinking:
            yield Reasoning(said.thinking)
        if said.content:
            odds = line.logprobs
            yield Text(
                said.content, 0, tuple([each.read(call.logprobs or 0) for each in odds]) if odds else ()
            )
        for made in said.tool_calls or ():
            arguments = msgspec.json.encode(made.function.arguments or {}).decode()
            yield ToolCallPart(calls, arguments, made.id or new_id("call_"), made.function.name)
            calls += 1
        if line.done:
            if line.done_reason == "load":
                raise failures.empty_prompt()
            yield Finish(finish_reason(line.done_reason, calls > 0))
            yield Done(Usage(line.prompt_eval_count, line.eval_count))
