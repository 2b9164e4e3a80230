"""Ollama's own formats for messages and for the lines of a reply."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from llm_server.backends import failures
from llm_server.backends.contract import StreamedError
from llm_server.backends.openai_reply import TokenLogprob, finish_reason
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
            names |= {tool_call.id: tool_call.name for tool_call in message.tool_calls}
            entry["tool_calls"] = [_tool_call_entry(tool_call) for tool_call in message.tool_calls]
        if called := message.tool_call_id:
            entry |= {"tool_call_id": called, "tool_name": names.get(called, message.name)}
        entries.append(entry)
    return entries


def _tool_call_entry(call: ToolCall) -> dict[str, Any]:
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


class _ToolCall(Struct):
    function: _Function
    id: str = ""


class _Message(Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_ToolCall] | None = None


class _Line(Struct, gc=False):
    response: str = ""
    thinking: str = ""
    message: _Message | None = None
    logprobs: list[TokenLogprob] | None = None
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
        message = line.message or _Message(line.response, line.thinking)
        if message.thinking:
            yield Reasoning(message.thinking)
        if message.content:
            logprobs = line.logprobs
            yield Text(
                message.content,
                0,
                tuple([each.read(call.logprobs or 0) for each in logprobs]) if logprobs else (),
            )
        for tool_call in message.tool_calls or ():
            arguments = msgspec.json.encode(tool_call.function.arguments or {}).decode()
            yield ToolCallPart(calls, arguments, tool_call.id or new_id("call_"), tool_call.function.name)
            calls += 1
        if line.done:
            if line.done_reason == "load":
                raise failures.empty_prompt()
            yield Finish(finish_reason(line.done_reason, calls > 0))
            yield Done(Usage(line.prompt_eval_count, line.eval_count))
