"""Ollama's replies: one JSON object, or one on each line of a stream."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.json import encode

from llm_server.api.json_pieces import lazy_array
from llm_server.api.openai.replies import logprob_of
from llm_server.errors import GatewayError
from llm_server.generation import (
    CUT_SHORT,
    Choice,
    Done,
    Event,
    Finish,
    Logprob,
    Reasoning,
    Result,
    Text,
    ToolCallPart,
    Usage,
    collect,
)
from llm_server.pipeline.reply import Waiting


def error_shape(error: GatewayError) -> dict[str, object]:
    return {"error": error.message, "code": error.code, "param": error.param}


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


class Lines:
    """Writes the reply of /api/chat, or else of /api/generate. Make it before the request is submitted."""

    def __init__(self, model: str, *, chat: bool) -> None:
        self.model = model
        self._chat = chat
        self._created = now()
        self._started = time.monotonic_ns()
        self._first_event = 0
        self._ending: list[Event] = []  # a tool call is sent whole, so its pieces wait for the end

    def whole(self, result: Result) -> dict[str, Any]:
        choice = result.choices[0]
        content = self._content(choice.text, choice.reasoning, _calls(choice), choice.logprobs)
        return content | self._summary(choice, result.usage)

    def loaded(self) -> dict[str, Any]:
        """The answer to a request with no prompt, by which a client asks that the model be loaded."""
        return self._content() | {"done": True, "done_reason": "load"}

    def start(self) -> bytes:
        return b""

    def waiting(self, _: Waiting) -> bytes:
        """Clients parse every line as JSON, even an empty one, so this is a piece with no text."""
        return _line(self._content())

    def event(self, event: Event) -> bytes:
        self._first_event = self._first_event or time.monotonic_ns()
        if isinstance(event, Text):
            return _line(self._content(event.text, logprobs=event.logprobs))
        if isinstance(event, Reasoning):
            return _line(self._content(thinking=event.text))
        if isinstance(event, ToolCallPart | Finish):
            self._ending.append(event)
        elif isinstance(event, Done):
            choice = collect(self._ending).choices[0]
            calls = _calls(choice)
            last = _line(self._content() | self._summary(choice, event.usage))
            return _line(self._content(calls=calls)) + last if calls else last
        return b""

    def fail(self, error: GatewayError) -> bytes:
        return _line(error_shape(error))

    def _content(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[object] = (),
        logprobs: Sequence[Logprob] = (),
    ) -> dict[str, Any]:
        content: dict[str, Any] = {"role": "assistant", "content": text} if self._chat else {"response": text}
        if thinking:
            content["thinking"] = thinking
        if calls:
            content["tool_calls"] = calls
        if self._chat:
            content = {"message": content}
        if logprobs:
            content["logprobs"] = lazy_array(lambda _, each: logprob_of(each), logprobs)
        return {"model": self.model, "created_at": self._created, **content, "done": False}

    def _summary(self, choice: Choice, usage: Usage) -> dict[str, Any]:
        ended, first = time.monotonic_ns(), self._first_event or self._started
        return {
            "done": True,
            "done_reason": "length" if choice.finish == "length" else "stop",
            "total_duration": ended - self._started,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": first - self._started,
            "eval_count": usage.completion_tokens,
            "eval_duration": ended - first,
        }


def _line(value: object) -> bytes:
    return encode(value, enc_hook=list) + b"\n"  # the hook writes a LazyArray


def _calls(choice: Choice) -> list[dict[str, Any]]:
    """Arguments are an object here, so a call that the token limit has cut cannot be given."""
    calls = []
    for index, call in enumerate(choice.tool_calls):
        try:
            arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict)
        except (msgspec.DecodeError, RecursionError):
            if choice.finish in CUT_SHORT:
                break
            problem = "The model called a tool with arguments that are not a JSON object."
            raise GatewayError(502, "invalid_tool_call", problem) from None
        calls.append({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}})
    return calls
