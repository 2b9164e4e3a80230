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
    BOS_TOKENS,
    Backend,
    Events,
    StreamedError,
    digest,
    with_stop_strings,
)
from llm_server.backends.openai import ModelList
from llm_server.backends.openai_reply import finish_reason
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError, invalid, unsupported
from llm_server.generation import (
    Call,
    Constraint,
    Done,
    EngineInfo,
    Event,
    Finish,
    Ignored,
    Logprob,
    Placement,
    Text,
    Usage,
)
from llm_server.prompt.counting import bounds

_MAX_CONSTRAINT_BYTES = 2047
_MINIMUMS = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_TOTAL_LENGTH = re.compile(rb'(?:> |max_req_total_len:)(\d+)"')


class _Name(Struct):
    model_name: str


class _ServerInfo(Struct):
    max_req_total_len: int | None = None


class _Count(Struct):
    ntokens: int


class _Token(Struct, gc=False):
    text: str = ""
    logprob: float | None = None
    count_output_tokens: int = 0
    prompt_tokens: int = 0


class _Chunk(Struct, gc=False):
    token: _Token | None = None
    finish_reason: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class LightLlm(Backend):
    kind = "lightllm"
    abilities = Abilities(
        same_names("temperature", "top_p", "top_k", "ignore_eos", *_MINIMUMS)
        | {"min_tokens": "min_new_tokens"},
        max_logprobs=0,
        token_prompts=True,
    )

    def recognises(self) -> bool:
        return self._probe_optional(_Name, "/get_model_name") is not None

    def probe(self) -> EngineInfo:
        name = self._probe(_Name, "/get_model_name").model_name
        return EngineInfo(
            self.kind,
            slots=self._setting("slots", None, 16),
            context=self._setting("context", self._told_context(), ASSUMED_CONTEXT),
            fingerprint=digest(self.kind, name),
            model=name,
            tasks=("chat",),
            counts=True,
            stops_at_context=True,
        )

    def check(self, info: EngineInfo) -> bool:
        # Its /health generates a token, and fails when the engine is only busy.
        return self._probe(_Name, "/get_model_name").model_name == info.model

    def count(self, call: Call, info: EngineInfo) -> int:
        if isinstance(call.prompt, tuple):
            return len(call.prompt)
        body = {"text": call.prompt, "parameters": _bos_fields(call)}
        return self._request(_Count, "/tokens", body, self.config.silence_seconds).ntokens

    def generate(self, call: Call, info: EngineInfo, placement: Placement) -> Events:
        limit = self._max_new_tokens(call, info)
        parameters = self.abilities.sampling(call.sampling) | _bos_fields(call)
        parameters |= {"do_sample": True, "max_new_tokens": limit}
        parameters["min_new_tokens"] = min(parameters.get("min_new_tokens") or 1, limit)
        if parameters.get("top_p") == 0:
            parameters |= {"top_p": 1, "top_k": 1}
        if parameters.get("top_k") == 0:
            parameters["top_k"] = -1
        if call.constraint:
            name, source = _constraint_parameter(call.constraint)
            parameters[name] = source
        body = {"inputs": call.prompt, "parameters": parameters}
        return self._stream("/generate_stream", body, partial(_read_stream, call))

    def _told_context(self) -> int | None:
        listed = self._probe_optional(ModelList, "/v1/models")
        if listed and listed.data and listed.data[0].context:  # It allows for a small KV cache too.
            return listed.data[0].context
        if server := self._probe_optional(_ServerInfo, "/get_server_info"):
            return server.max_req_total_len
        # Older releases tell it only in the error for a request that is too long. Newer ones would run it.
        _, refusal = self._fetch_verdict(
            "/generate", {"inputs": "a", "parameters": {"max_new_tokens": 2**30}}
        )
        reported = _TOTAL_LENGTH.search(refusal)
        return int(reported[1]) if reported else None

    def _lacking(self, call: Call) -> list[Ignored]:
        return [
            Ignored(name, f"the model's engine takes no value below {least}")
            for name, least in _MINIMUMS.items()
            if (value := getattr(call.sampling, name)) is not None and value < least
        ]

    def _refusal(self, call: Call) -> GatewayError | None:
        if (
            call.constraint
            and len(_constraint_parameter(call.constraint)[1].encode()) > _MAX_CONSTRAINT_BYTES
        ):
            why = f"the model's engine takes a constraint of at most {_MAX_CONSTRAINT_BYTES} bytes"
            return unsupported("structured_outputs", why)
        return None

    def _max_new_tokens(self, call: Call, info: EngineInfo) -> int:
        """A limit that fits the context. With a larger one, LightLLM drops the stream or trims the prompt."""
        _, upper_bound = bounds(call)
        if call.prompt and call.max_tokens and upper_bound + call.max_tokens <= info.context:
            return call.max_tokens
        size = self.count(call, info)
        if not size:
            raise failures.empty_prompt()
        if size >= info.context:
            message = f"The prompt has {size} tokens, and the model's context holds {info.context}."
            raise invalid(message, code=CONTEXT_EXCEEDED)
        return min(call.max_tokens or info.context, info.context - size)


def _bos_fields(call: Call) -> dict[str, Any]:
    has_bos = isinstance(call.prompt, str) and call.prompt.startswith(BOS_TOKENS)
    return {"add_special_tokens": False} if has_bos else {}


def _constraint_parameter(constraint: Constraint) -> tuple[str, str]:
    if constraint.kind == "json":
        return "guided_json", msgspec.json.encode(constraints.to_schema(constraint)).decode()
    if (pattern := constraints.to_regex(constraint)) is not None:
        return "regular_constraint", pattern
    return "guided_grammar", constraints.to_gbnf(constraint)


def _read_stream(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    """The gateway matches stop strings, since LightLLM finds each in only one of its tokenizations."""
    last = _Token()

    def usage() -> Usage:
        return Usage(last.prompt_tokens, last.count_output_tokens)

    def events() -> Iterator[Event]:
        nonlocal last
        for payload in stream:
            chunk = _decode(payload)
            if not chunk.token:
                raise StreamedError(payload)
            last = chunk.token
            if call.logprobs is not None and last.logprob is not None:
                yield Text(last.text, 0, (Logprob(last.text, last.logprob, tuple(last.text.encode())),))
            elif last.text:
                yield Text(last.text)
            if chunk.finish_reason:
                yield Finish(finish_reason(chunk.finish_reason, False))
                yield Done(usage())

    return with_stop_strings(events(), call.stop, usage) if call.stop else events()
