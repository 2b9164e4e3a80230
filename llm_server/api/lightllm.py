"""LightLLM's protocol: /generate and /generate_stream."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from flask import Blueprint, Response
from msgspec import Meta, Raw, structs
from msgspec.json import encode

from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.failures import openai_shape, use_error_shape
from llm_server.api.fields.forms import Schema, json_constraint, one_constraint, text_constraint
from llm_server.api.fields.reading import Fields, Preference, Refused, read
from llm_server.api.fields.sampling import SamplerFields, sampling_of, stops_of, token_limit
from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Choice, Done, Event, Finish, Ignored, Request, Result, Sampling, Text
from llm_server.sampling import NonNegativeInt

_TOKEN = (
    b'data:{"token":{"id":null,"text":%b,"logprob":null,"special":false,"count_output_tokens":%d,'
    b'"prompt_tokens":%d},"generated_text":null,"finished":%b,"finish_reason":%b,"details":null}\n\n'
)

blueprint = Blueprint("lightllm", __name__)


class Parameters(SamplerFields, kw_only=True):
    max_new_tokens: int = 16
    n: Annotated[int, Meta(ge=1)] | None = None
    best_of: Annotated[int, Meta(ge=1)] = 1
    stop_sequences: str | list[str | list[int] | None] = ""
    regular_constraint: str | None = None
    guided_json: Schema | None = None
    guided_grammar: str | None = None
    exponential_decay_length_penalty: tuple[int, float] = (1, 1)
    return_details: bool = False

    refused: ClassVar[Mapping[str, Refused]] = {
        **SamplerFields.refused,
        "input_penalty": Preference("which tokens a penalty counts is the engine's choice"),
        "print_eos_token": Preference("special tokens are never part of the reply"),
    }


class Body(Fields, kw_only=True):
    inputs: str | tuple[NonNegativeInt, ...]
    parameters: Raw = Raw(b"{}")
    multimodal_params: dict[str, Any] | None = None
    model: str = ""

    bulk = ("inputs", "parameters")


def error_shape(error: GatewayError) -> dict[str, object]:
    return {"message": error.message, **openai_shape(error)}


use_error_shape(blueprint, "/generate", error_shape)


@blueprint.post("/generate")
def generate() -> Response:
    ctx = current()
    ctx.authenticate()
    request = _request_of(ctx.body(Raw), stream=False)
    return json_response(_reply(ctx.submit(request).collect(), details=request.logprobs is not None))


@blueprint.post("/generate_stream")
def generate_stream() -> Response:
    ctx = current()
    ctx.authenticate()
    reply = ctx.submit(_request_of(ctx.body(Raw), stream=True), stream=True)
    frames = streaming.stream(ctx, reply, Tokens()).iter_encoded()
    # LightLLM's clients parse every non-empty line as JSON, so SSE comments are sent as empty lines.
    return streaming.event_stream(b"\n" if frame.startswith(b":") else frame for frame in frames)


class Tokens:
    """Encodes /generate_stream. Usage is known only at the end, so an event with no text comes last."""

    def __init__(self) -> None:
        self._count = 0
        self._reason = "stop"

    def start(self) -> bytes:
        return b""

    def event(self, event: Event) -> bytes:
        if isinstance(event, Text):
            self._count += 1
            return _TOKEN % (encode(event.text), self._count, 0, b"false", b"null")
        if isinstance(event, Finish):
            self._reason = event.reason
        elif isinstance(event, Done):
            usage, reason = event.usage, encode(self._reason)
            return _TOKEN % (b'""', usage.completion_tokens, usage.prompt_tokens, b"true", reason)
        return b""

    def fail(self, error: GatewayError) -> bytes:
        return b"data:%b\n\n" % encode(error_shape(error))


def _request_of(data: Raw, *, stream: bool) -> Request:
    body = read(data, Body)
    given = read(body.parameters, Parameters, "parameters")
    n = given.n or given.best_of
    stops = [given.stop_sequences] if isinstance(given.stop_sequences, str) else given.stop_sequences
    if any((body.multimodal_params or {}).values()):
        raise unsupported("multimodal_params", "send images to /v1/chat/completions")
    ignored = list(given.ignored)
    if given.best_of not in (1, n):
        ignored.append(Ignored("parameters.best_of", "it must equal 'n'"))
    if stream and n > 1:
        raise unsupported("parameters.n", "a stream has one reply")
    if given.exponential_decay_length_penalty[1] != 1:
        ignored.append(
            Ignored("parameters.exponential_decay_length_penalty", "this server has no such sampler")
        )
    if any(stop and not isinstance(stop, str) for stop in stops):
        raise unsupported("parameters.stop_sequences", "give stop sequences as text, not token ids")
    constraints = {
        "parameters.regular_constraint": text_constraint("regex", given.regular_constraint),
        "parameters.guided_json": json_constraint(given.guided_json),
        "parameters.guided_grammar": text_constraint("grammar", given.guided_grammar),
    }
    return Request(
        body.model,
        prompts=(body.inputs,),
        n=n,
        max_tokens=token_limit(**{"parameters.max_new_tokens": given.max_new_tokens}),
        stop=stops_of([stop for stop in stops if isinstance(stop, str)], "parameters.stop_sequences"),
        sampling=_sampling(given),
        logprobs=0 if given.return_details and not stream else None,
        constraint=one_constraint(constraints),
        ignored=tuple(ignored),
    )


def _sampling(given: Parameters) -> Sampling:
    sampling = sampling_of(given)
    if given.min_new_tokens == 1:  # LightLLM counts the end-of-text token, so 1 demands nothing
        sampling = structs.replace(sampling, min_tokens=None)
    if not given.do_sample:
        sampling = structs.replace(sampling, temperature=0.0, top_p=None, top_k=None)
    return sampling


def _reply(result: Result, *, details: bool) -> dict[str, Any]:
    choices = result.choices
    each: dict[str, list[Any]] = {
        "count_output_tokens": _shares(result.usage.completion_tokens, choices),
        "finish_reason": [choice.finish for choice in choices],
    }
    if details:
        each["tokens"] = [
            [{"id": None, "text": token.token, "logprob": token.logprob} for token in choice.logprobs]
            for choice in choices
        ]
    return {
        "generated_text": [choice.text for choice in choices],
        "prompt_tokens": result.usage.prompt_tokens,
        **{name: values if len(choices) > 1 else values[0] for name, values in each.items()},
    }


def _shares(tokens: int, choices: list[Choice]) -> list[int]:
    """Each choice's token count. Only the total is known, so it is split by the lengths of the texts."""
    shares, length = [], sum([len(choice.text) + 1 for choice in choices])
    for choice in choices:
        shares.append(round(tokens * (len(choice.text) + 1) / length))
        tokens, length = tokens - shares[-1], length - len(choice.text) - 1
    return shares
