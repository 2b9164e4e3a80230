"""A chat completion's reply."""

from collections.abc import Sequence
from typing import Any

from llm_server.api.openai.replies import Chunks, heading, logprobs_of, usage_of
from llm_server.generation import Choice, Event, Finish, Logprob, Reasoning, Result, Text, ToolCallPart


def chat_reply(result: Result, model: str) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": _message(choice),
            "logprobs": _logprobs(choice.logprobs),
            "finish_reason": choice.finish,
        }
        for index, choice in enumerate(result.choices)
    ]
    return heading("chatcmpl", "chat.completion", model) | {
        "choices": choices,
        "usage": usage_of(result.usage),
    }


class ChatChunks(Chunks):
    def __init__(self, model: str, include_usage: bool) -> None:
        super().__init__(heading("chatcmpl", "chat.completion.chunk", model), include_usage)

    def opening(self, index: int) -> dict[str, Any]:
        return _change(index, {"role": "assistant", "content": ""})

    def choice(self, event: Event) -> dict[str, Any] | None:
        if isinstance(event, Text):
            return _change(event.choice, {"content": event.text}) | {"logprobs": _logprobs(event.logprobs)}
        if isinstance(event, Reasoning):
            return _change(event.choice, {"reasoning_content": event.text})
        if isinstance(event, ToolCallPart):
            more = {"function": {"arguments": event.arguments}}
            call = _call(event.id, event.name, event.arguments) if event.id or event.name else more
            return _change(event.choice, {"tool_calls": [{"index": event.index, **call}]})
        if isinstance(event, Finish):
            return _change(event.choice, {}) | {"finish_reason": event.reason}
        return None


def _change(index: int, delta: dict[str, Any]) -> dict[str, Any]:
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
    return {"content": logprobs_of(logprobs), "refusal": None} if logprobs else None
