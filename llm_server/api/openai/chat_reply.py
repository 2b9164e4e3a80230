"""A chat completion's reply."""

from collections.abc import Sequence
from typing import Any

from llm_server.api.json_pieces import lazy_array
from llm_server.api.openai.replies import Chunks, heading, logprob_of, usage_of
from llm_server.generation import Choice, Event, Finish, Logprob, Reasoning, Result, Text, ToolCallPart


def chat_reply(result: Result, model: str, request_id: str, legacy: bool = False) -> dict[str, Any]:
    """`legacy`: a call is given in the older form, as `function_call`."""
    return heading("chatcmpl", "chat.completion", model, request_id) | {
        "choices": lazy_array(_legacy_choice if legacy else _whole_choice, result.choices),
        "usage": usage_of(result.usage),
    }


class ChatChunks(Chunks):
    def __init__(self, model: str, request_id: str, include_usage: bool) -> None:
        super().__init__(heading("chatcmpl", "chat.completion.chunk", model, request_id), include_usage)

    def opening(self, index: int) -> dict[str, Any]:
        return _delta_choice(index, {"role": "assistant", "content": ""})

    def choice(self, event: Event) -> dict[str, Any] | None:
        if isinstance(event, Text):
            return _delta_choice(event.choice, {"content": event.text}) | {
                "logprobs": _logprobs(event.logprobs)
            }
        if isinstance(event, Reasoning):
            return _delta_choice(event.choice, {"reasoning_content": event.text})
        if isinstance(event, ToolCallPart):
            more = {"function": {"arguments": event.arguments}}
            call = _call(event.id, event.name, event.arguments) if event.id or event.name else more
            return _delta_choice(event.choice, {"tool_calls": [{"index": event.index, **call}]})
        if isinstance(event, Finish):
            return _delta_choice(event.choice, {}) | {"finish_reason": event.reason}
        return None


class LegacyChatChunks(ChatChunks):
    """The stream for a request with `functions`, which has room for only one call."""

    def choice(self, event: Event) -> dict[str, Any] | None:
        if isinstance(event, ToolCallPart):
            call = ({"name": event.name} if event.name else {}) | {"arguments": event.arguments}
            return None if event.index else _delta_choice(event.choice, {"function_call": call})
        if isinstance(event, Finish) and event.reason == "tool_calls":
            return _delta_choice(event.choice, {}) | {"finish_reason": "function_call"}
        return super().choice(event)


def _legacy_choice(index: int, choice: Choice) -> dict[str, Any]:
    whole = _whole_choice(index, choice)
    if calls := whole["message"].pop("tool_calls", None):
        whole["message"]["function_call"] = calls[0]["function"]
    return whole | {"finish_reason": "function_call"} if choice.finish == "tool_calls" else whole


def _whole_choice(index: int, choice: Choice) -> dict[str, Any]:
    return {
        "index": index,
        "message": _message(choice),
        "logprobs": _logprobs(choice.logprobs),
        "finish_reason": choice.finish,
    }


def _delta_choice(index: int, delta: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _message(choice: Choice) -> dict[str, Any]:
    content = None if choice.tool_calls and not choice.text else choice.text
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in choice.tool_calls]
    return message


def _call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _logprobs(logprobs: Sequence[Logprob]) -> dict[str, Any] | None:
    if not logprobs:
        return None
    return {"content": lazy_array(lambda _, each: logprob_of(each), logprobs), "refusal": None}
