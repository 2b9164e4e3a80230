"""The routes by which editors ask to fill in the middle: llama-server's and Mistral's."""

from collections.abc import Mapping
from typing import Any, ClassVar

from flask import Blueprint, Response
from msgspec import Raw, Struct
from msgspec.json import encode

from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.failures import openai_shape
from llm_server.api.fields.reading import Preference, Refused, read
from llm_server.api.openai.chat_reply import ChatChunks, chat_reply
from llm_server.api.openai.options import Options, request_of
from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Choice, Done, Event, Finish, Infill, Text, Usage

blueprint = Blueprint("infill", __name__)

_NO_LOGPROBS = Refused("use 'suffix' on /v1/completions")


class FimBody(Options, kw_only=True):
    prompt: str = ""
    suffix: str = ""

    bulk = ("prompt", "suffix")

    refused: ClassVar[Mapping[str, Refused]] = {**Options.refused, "logprobs": _NO_LOGPROBS}


class ExtraFile(Struct):
    text: str
    filename: str | None = None


class InfillBody(Options, kw_only=True):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: tuple[ExtraFile, ...] = ()
    prompt: str = ""  # the start of the middle

    bulk = ("input_prefix", "input_suffix", "input_extra", "prompt")

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "n_probs": _NO_LOGPROBS,
        **dict.fromkeys(
            ("n_indent", "t_max_predict_ms"), Preference("end the reply by 'n_predict' or 'stop'")
        ),
    }


@blueprint.post("/v1/fim/completions")
def fim_completions() -> Response:
    """The request is like a completion's, but the reply is a chat's."""
    ctx = current()
    ctx.authenticate()
    body = read(ctx.body(Raw), FimBody)
    request = request_of(body, prompts=("",), infill=Infill(body.prompt, body.suffix))
    reply = ctx.submit(request, stream=body.stream)
    if body.stream:
        return streaming.stream(ctx, reply, ChatChunks(reply.model, ctx.id, body.include_usage))
    return json_response(chat_reply(reply.collect(), reply.model, ctx.id))


@blueprint.post("/infill")
def infill() -> Response:
    ctx = current()
    ctx.authenticate()
    body = read(ctx.body(Raw), InfillBody)
    if body.n > 1:
        raise unsupported("n", "a reply of this route has one text")
    if body.n_predict == 0:  # llama.vim has its files read ahead this way, and llama-server writes one token
        body.n_predict = 1
    files = tuple([(each.filename or "tmp", each.text) for each in body.input_extra])
    gap = Infill(body.input_prefix, body.input_suffix, files)
    reply = ctx.submit(request_of(body, prompts=(body.prompt,), infill=gap), stream=body.stream)
    if body.stream:
        return streaming.stream(ctx, reply, _Events(reply.model))
    result = reply.collect()
    return json_response(_last(reply.model, result.choices[0], result.usage))


class _Events:
    def __init__(self, model: str) -> None:
        self._model = model
        self._ending = Choice()

    def start(self) -> bytes:
        return b""

    def event(self, event: Event) -> bytes:
        if isinstance(event, Text):
            return _frame({"index": 0, "content": event.text, "stop": False})
        if isinstance(event, Finish):
            self._ending = Choice(finish=event.reason, stop=event.stop)
        return _frame(_last(self._model, self._ending, event.usage)) if isinstance(event, Done) else b""

    def fail(self, error: GatewayError) -> bytes:
        return _frame(openai_shape(error))


def _frame(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def _last(model: str, choice: Choice, usage: Usage) -> dict[str, Any]:
    return {
        "index": 0,
        "content": choice.text,
        "model": model,
        "stop": True,
        "stop_type": "limit" if choice.finish == "length" else "word" if choice.stop else "eos",
        "stopping_word": choice.stop,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_predicted": usage.completion_tokens,
        "tokens_cached": usage.cached_tokens,
    }
