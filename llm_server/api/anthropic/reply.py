"""A reply and an error as Anthropic writes them, whole and streamed."""

from typing import Any

import msgspec
from msgspec.json import encode

from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import (
    CUT_SHORT,
    Done,
    Event,
    Finish,
    Reasoning,
    Result,
    Text,
    ToolCall,
    ToolCallPart,
    Usage,
)
from llm_server.usage.ids import reply_id

_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_shape(error: GatewayError, request_id: str) -> dict[str, Any]:
    kind = _ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Clients look for these words to know that they should shorten the conversation.
    message = f"prompt is too long: {error.message}" if error.code == CONTEXT_EXCEEDED else error.message
    details = {"type": kind, "message": message, "code": error.code, "param": error.param}
    return {"type": "error", "error": details, "request_id": request_id}


def message_reply(result: Result, model: str, request_id: str) -> dict[str, Any]:
    choice = result.choices[0]
    content: list[dict[str, Any]] = []
    if choice.reasoning:
        content.append({"type": "thinking", "thinking": choice.reasoning, "signature": _SIGNATURE})
    if choice.text:
        content.append({"type": "text", "text": choice.text})
    for call in choice.tool_calls:
        content.append(_tool_use(call.id, call.name, _input_of(call, cut=choice.finish in CUT_SHORT)))
    ending = _ending(Finish(choice.finish, choice.stop))
    return _empty_message(model, request_id, result.usage) | {"content": content, **ending}


class MessageEvents:
    """Encodes the stream, one content block at a time.

    The fixed part of a block's deltas is encoded once, when the block opens.
    """

    def __init__(self, model: str, request_id: str, prompt_tokens: int) -> None:
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._request_id = request_id
        self._open: object = None  # Text, Reasoning, or the number of a call
        self._index = -1
        self._deltas: dict[object, bytes] = {}
        self._finish = Finish("stop")

    def start(self) -> bytes:
        message = _empty_message(self._model, self._request_id, Usage(self._prompt_tokens))
        return _frame("message_start", message=message)

    def event(self, event: Event) -> bytes:
        if isinstance(event, Text):
            head = b"" if self._open is Text else self._begin(Text, {"type": "text", "text": ""}, "text")
            return head + self._delta(Text, event.text)
        if isinstance(event, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
            head = b"" if self._open is Reasoning else self._begin(Reasoning, block, "thinking")
            return head + self._delta(Reasoning, event.text)
        if isinstance(event, ToolCallPart):
            head = b""
            if event.index not in self._deltas:
                head = self._begin(event.index, _tool_use(event.id, event.name, {}), "partial_json")
            return head + self._delta(event.index, event.arguments)
        if isinstance(event, Finish):
            self._finish = event
        elif isinstance(event, Done):
            ending = _frame("message_delta", delta=_ending(self._finish), usage=_usage(event.usage))
            return self._end() + ending + _frame("message_stop")
        return b""

    def fail(self, error: GatewayError) -> bytes:
        return b"event: error\ndata: %b\n\n" % encode(error_shape(error, self._request_id))

    def _begin(self, kind: object, block: dict[str, Any], field: str) -> bytes:
        ended = self._end()
        self._open = kind
        self._index += 1
        delta = {"type": "input_json_delta" if field == "partial_json" else f"{field}_delta", field: ""}
        empty = _frame("content_block_delta", index=self._index, delta=delta)
        self._deltas[kind] = empty.rpartition(b'""')[0]
        return ended + _frame("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: object, text: str) -> bytes:
        return self._deltas[kind] + encode(text) + b"}}\n\n"

    def _end(self) -> bytes:
        if self._open is None:
            return b""
        signed = b""
        if self._open is Reasoning:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            signed = _frame("content_block_delta", index=self._index, delta=delta)
        return signed + _frame("content_block_stop", index=self._index)


def _frame(name: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def _empty_message(model: str, request_id: str, usage: Usage) -> dict[str, Any]:
    return {
        "id": reply_id("msg_", request_id),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _ending(finish: Finish) -> dict[str, Any]:
    if finish.reason == "stop" and finish.stop:
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
    return {"stop_reason": _REASONS[finish.reason], "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, int]:
    """The three counts of input add up to the whole prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _tool_use(id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _input_of(call: ToolCall, *, cut: bool) -> dict[str, Any]:
    try:
        return msgspec.json.decode(call.arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        if cut:
            return {}
        message = f"The model's arguments for the tool {call.name[:140]!r} are not a JSON object."
        raise GatewayError(502, "invalid_tool_call", message) from None
