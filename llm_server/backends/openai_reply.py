"""Reads OpenAI's chunks and embeddings, which llama.cpp and vLLM send too."""

import base64
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from llm_server.backends import failures
from llm_server.backends.contract import StreamedError
from llm_server.errors import unsupported
from llm_server.generation import (
    Call,
    Done,
    Event,
    Finish,
    FinishReason,
    Logprob,
    Reasoning,
    Text,
    ToolCallPart,
    Usage,
    new_id,
)
from llm_server.prompt.counting import bounds

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenLogprob(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: tuple[int, ...] | None = None
    top_logprobs: "list[TokenLogprob] | None" = None

    def read(self, alternatives: int) -> Logprob:
        top = tuple([entry.read(0) for entry in (self.top_logprobs or ())[:alternatives]])
        logprob = _MIN_LOGPROB if self.logprob is None else max(self.logprob, _MIN_LOGPROB)
        return Logprob(self.token, logprob, self.bytes or tuple(self.token.encode()), top)


class _Logprobs(Struct):
    content: list[TokenLogprob] | None = None
    # The completions route sends the next three fields instead of `content`.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def read(self, alternatives: int) -> tuple[Logprob, ...]:
        entries = self.content or []
        tops = self.top_logprobs or [None] * len(self.tokens or ())
        for token, logprob, top in zip(self.tokens or (), self.token_logprobs or (), tops, strict=False):
            ranked = sorted((top or {}).items(), key=lambda pair: -pair[1])
            entries.append(TokenLogprob(token, logprob, None, [TokenLogprob(*pair) for pair in ranked]))
        return tuple([entry.read(alternatives) for entry in entries])


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # vLLM
    matched_stop: str | int | None = None  # SGLang


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class Timings(Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    timings: Timings | None = None  # llama.cpp


_decode = msgspec.json.Decoder(_Chunk).decode


class _ToolCallNumbering:
    """Numbers tool calls from 0. Some servers repeat the id and name, or give every call one index."""

    def __init__(self) -> None:
        self.count = 0
        self._open: dict[int | None, tuple[int, str]] = {}

    def read(self, delta: _CallDelta) -> ToolCallPart:
        function = delta.function or _Function()
        known = self._open.get(delta.index)
        if known and not (function.name and delta.id and delta.id != known[1]):
            return ToolCallPart(known[0], function.arguments or "")
        if not function.name:
            raise failures.malformed("the engine began a tool call with no name")
        self._open[delta.index] = (self.count, delta.id or "")
        self.count += 1
        return ToolCallPart(
            self.count - 1, function.arguments or "", delta.id or new_id("call_"), function.name
        )


class UsageCounter:
    """A reply's usage so far, from the best figures that the server has sent."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.reported: _Usage | None = None
        self.timings: Timings | None = None
        self.chunks = 0

    def usage(self) -> Usage:
        reported, timings = self.reported, self.timings
        cached = timings.cache_n if timings else 0
        if reported:
            details = reported.prompt_tokens_details
            cached = (details and details.cached_tokens) or cached
            return Usage(reported.prompt_tokens, reported.completion_tokens or 0, cached)
        if timings:
            return Usage(cached + timings.prompt_n, timings.predicted_n, cached)
        # The server reported no usage. Estimate it, or the request would escape the token limits.
        return Usage(bounds(self.call)[0], self.chunks)


def read_chunks(counter: UsageCounter, stream: Iterator[bytes]) -> Iterator[Event]:
    """Events from chat or completion chunks. A stream with no finish reason gives no Finish."""
    call, calls = counter.call, _ToolCallNumbering()
    reason = stop = ""
    owes_logprobs = call.logprobs is not None  # Some servers take the field and ignore it.
    refused = False
    for payload in stream:
        if payload == b"[DONE]":
            break
        chunk = _decode(payload)
        if chunk.error or chunk.object == "error":
            raise StreamedError(payload)
        if chunk.usage:
            counter.reported = chunk.usage
        if chunk.timings:
            counter.timings = chunk.timings
        if not chunk.choices:
            continue
        counter.chunks += 1
        choice = chunk.choices[0]
        delta = choice.delta
        text = (delta.content if delta else choice.text) or ""
        if delta and delta.refusal:
            text, refused = text + delta.refusal, True
        if delta and (thought := delta.reasoning_content or delta.reasoning):
            yield Reasoning(thought)
            if not text:
                owes_logprobs &= not choice.logprobs
                choice.logprobs = None
        if choice.logprobs and call.logprobs is not None:
            yield Text(text, 0, choice.logprobs.read(call.logprobs))
            owes_logprobs = False
        elif text:
            if owes_logprobs and not text.isspace():
                raise unsupported("logprobs", "the model's engine gives none")
            yield Text(text)
        if delta and delta.tool_calls:
            yield from map(calls.read, delta.tool_calls)
        if choice.finish_reason:
            reason = choice.finish_reason
            stop = next((s for s in (choice.stop_reason, choice.matched_stop) if isinstance(s, str)), stop)
    else:
        if not counter.reported:  # Neither usage nor [DONE] came, so the stream may have been cut.
            return
    if reason:
        reason = "content_filter" if refused else reason
        yield Finish(finish_reason(reason, calls.count > 0), stop if stop in call.stop else "")
        yield Done(counter.usage())


def finish_reason(reason: str, called: bool) -> FinishReason:
    if reason in ("length", "max_tokens", "model_length"):
        return "length"
    if reason in ("content_filter", "refusal"):
        return "content_filter"
    if reason in ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls", "function_call"):
        return "tool_calls" if called else "stop"
    raise failures.cut_off(f"the engine ended the reply with the reason {reason[:40]!r}")


class _Vector(Struct):
    embedding: str | list[float]


class Embeddings(Struct):
    data: list[_Vector]
    usage: _Usage | None = None

    def read(self) -> tuple[bytes, Usage]:
        return packed(self.data[0].embedding if self.data else []), Usage(
            self.usage.prompt_tokens if self.usage else 0
        )


def packed(vector: str | list[float]) -> bytes:
    try:
        data = (
            base64.b64decode(vector) if isinstance(vector, str) else struct.pack(f"<{len(vector)}f", *vector)
        )
    except (ValueError, OverflowError):
        data = b""
    if not data or len(data) % 4:
        raise failures.malformed("the engine sent an embedding that is empty or not float32")
    return data
