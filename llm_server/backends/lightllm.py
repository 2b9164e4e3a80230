"""LightLLM's own routes. They take raw prompts only, so chats are in the instruct format."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from llm_server import constraints
from llm_server.backends import failures
from llm_server.backends.abilities import Abilities, same_names
from llm_server.backends.contract import (
    ASSUMED_CONTEXT,
    BEGIN_OF_TEXT,
    Backend,
    Events,
    StreamedError,
    digest,
    stopped,
)
from llm_server.backends.openai_reply import finish_reason
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError, invalid, unsupported
from llm_server.generation import (
    Call,
    Constraint,
    Done,
    EngineInfo,
    Event,
    Finish,
    Logprob,
    Placement,
    Text,
    Usage,
)
from llm_server.prompt.counting import bounds

_MAX_CONSTRAINT_BYTES = 2047
_LEAST = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_TOTAL_LENGTH = re.compile(rb'(?:> |max_req_total_len:)(\d+)"')


class _Name(Struct):
    model_name: str


class _Count(Struct):
    ntokens: int


class _Token(Struct, gc=False):
    text: str = ""
    logprob: float | None = None
    count_output_tokens: int = 0
    prompt_tokens: int = 0


class _Piece(Struct, gc=False):
    token: _Token | None = None
    finish_reason: str | None = None


_decode = msgspec.json.Decoder(_Piece).decode


class LightLlm(Backend):
    kind = "lightllm"
    abilities = Abilities(
        same_names("temperature", "top_p", "top_k", "ignore_eos", *_LEAST) | {"min_tokens": "min_new_tokens"},
        max_logprobs=0,
        token_prompts=True,
    )

    def recognises(self) -> bool:
        return self._glance(_Name, "/get_model_name") is not None

    def probe(self) -> EngineInfo:
        name = self._look(_Name, "/get_model_name").model_name
        # It tells its context only in the refusal of a request that is too long.
        _, refusal = self._exchange("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 2**30}})
        told = _TOTAL_LENGTH.search(refusal)
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", None, 16),
            context=self._setting("context", int(told[1]) if told else None, ASSUMED_CONTEXT),
            fingerprint=digest(self.kind, name),
            model=name,
            counts=True,
            stops_at_context=True,
        )

    def check(self, info: EngineInfo) -> bool:
        # Its /health generates a token, and fails when the engine is only busy.
        return self._look(_Name, "/get_model_name").model_name == info.model

    def count(self, call: Call, info: EngineInfo) -> int:
        if isinstance(call.prompt, tuple):
            return len(call.prompt)
        body = {"text": call.prompt, "parameters": _beginning(call)}
        return self._ask(_Count, "/tokens", body, self.config.silence_seconds).ntokens

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        limit = self._limit(call, info)
        parameters = self.abilities.sampling(call.sampling) | _beginning(call)
        parameters |= {"do_sample": True, "max_new_tokens": limit}
        parameters["min_new_tokens"] = min(parameters.get("min_new_tokens") or 1, limit)
        if parameters.get("top_p") == 0:
            parameters |= {"top_p": 1, "top_k": 1}
        if parameters.get("top_k") == 0:
            parameters["top_k"] = -1
        if call.constraint:
            name, source = _constrained(call.constraint)
            parameters[name] = source
        body = {"inputs": call.prompt, "parameters": parameters}
        return self._stream("/generate_stream", body, partial(_read, call))

    def _refusal(self, call: Call) -> GatewayError | None:
        for name, least in _LEAST.items():
            if (value := getattr(call.sampling, name)) is not None and value < least:
                return unsupported(name, f"the model's engine takes no value below {least}")
        if call.constraint and len(_constrained(call.constraint)[1].encode()) > _MAX_CONSTRAINT_BYTES:
            why = f"the model's engine takes a constraint of at most {_MAX_CONSTRAINT_BYTES} bytes"
            return unsupported("structured_outputs", why)
        return None

    def _limit(self, call: Call, info: EngineInfo) -> int:
        """A limit that fits. Past it the engine drops the stream with no reason, or trims the prompt."""
        _, most = bounds(call)
        if call.prompt and call.max_tokens and most + call.max_tokens <= info.context:
            return call.max_tokens
        size = self.count(call, info)
        if not size:
            raise failures.empty_prompt()
        if size >= info.context:
            message = f"The prompt has {size} tokens, and the model's context holds {info.context}."
            raise invalid(message, code=CONTEXT_EXCEEDED)
        return min(call.max_tokens or info.context, info.context - size)


def _beginning(call: Call) -> dict[str, Any]:
    begun = isinstance(call.prompt, str) and call.prompt.startswith(BEGIN_OF_TEXT)
    return {"add_special_tokens": False} if begun else {}


def _constrained(constraint: Constraint) -> tuple[str, str]:
    if constraint.kind == "json":
        return "guided_json", msgspec.json.encode(constraints.to_schema(constraint)).decode()
    if (pattern := constraints.to_regex(constraint)) is not None:
        return "regular_constraint", pattern
    return "guided_grammar", constraints.to_gbnf(constraint)


def _read(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    """The engine's own stop sequences match only one way of cutting a string into tokens."""
    last = _Token()

    def usage() -> Usage:
        return Usage(last.prompt_tokens, last.count_output_tokens)

    def events() -> Iterator[Event]:
        nonlocal last
        for payload in stream:
            piece = _decode(payload)
            if not piece.token:
                raise StreamedError(payload)
            last = piece.token
            if call.logprobs is not None and last.logprob is not None:
                yield Text(last.text, 0, (Logprob(last.text, last.logprob, tuple(last.text.encode())),))
            elif last.text:
                yield Text(last.text)
            if piece.finish_reason:
                yield Finish(finish_reason(piece.finish_reason, False))
                yield Done(usage())

    return stopped(events(), call.stop, usage) if call.stop else events()
