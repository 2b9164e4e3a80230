"""The routes of Anthropic's Messages API."""

from contextlib import suppress

import gevent
from flask import Blueprint, Response
from msgspec import Raw

from llm_server.api import streaming
from llm_server.api.anthropic.reply import MessageEvents, error_shape, message_reply
from llm_server.api.anthropic.request import MessagesBody, messages_request
from llm_server.api.body import json_response
from llm_server.api.context import RequestContext, current
from llm_server.api.counting import count_prompt
from llm_server.api.failures import use_error_shape
from llm_server.api.fields.reading import read
from llm_server.errors import GatewayError
from llm_server.generation import Choice
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.reply import Reply
from llm_server.pipeline.resolving import check_messages
from llm_server.prompt.meter import Meter
from llm_server.prompt.target import target_of

START_COUNT_SECONDS = 0.5  # the longest that a stream waits for the count in its first event

blueprint = Blueprint("anthropic", __name__, url_prefix="/v1/messages")
use_error_shape(blueprint, "/v1/messages", lambda error: error_shape(error, current().id))


@blueprint.after_request
def name_request(response: Response) -> Response:
    response.headers["request-id"] = current().id
    return response


@blueprint.post("")
def messages() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    body = _body(ctx)
    reply = ctx.submit(
        messages_request(body, caller.account.name), stream=body.stream, keeps_prompt=body.stream
    )
    if body.stream:
        encoder = MessageEvents(reply.model, ctx.id, _prompt_tokens(ctx.pipeline, reply))
        return streaming.stream(ctx, reply, encoder)
    result = reply.collect()
    if body.warms_only:
        result.choices = [Choice(finish="length")]
    return json_response(message_reply(result, reply.model, ctx.id))


@blueprint.post("/count_tokens")
def count_tokens() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    tokens = count_prompt(ctx.pipeline, messages_request(_body(ctx), caller.account.name), caller)
    return json_response({"input_tokens": tokens})


def _prompt_tokens(pipeline: Pipeline, reply: Reply) -> int:
    """The count for `message_start`. An engine reports its own only at the end, so it is asked meanwhile."""
    prepared, reply.prepared = reply.prepared, None  # so that the stream does not hold the prompt
    assert prepared, "the request was submitted with keeps_prompt"
    if reply.usage.prompt_tokens:  # a cache hit
        return reply.usage.prompt_tokens
    if not prepared.counted:
        model, call = pipeline.catalog.known(reply.name), prepared.work.calls[0]
        # If counting fails, the estimate will do: the reply itself reports any fault that matters.
        with gevent.Timeout(START_COUNT_SECONDS, False), suppress(GatewayError):
            meter = Meter(target_of(model.config, model.infos), model.counter, pipeline.tokenizer, 0)
            return meter.measure(call).tokens
    return prepared.prompt_tokens


def _body(ctx: RequestContext) -> MessagesBody:
    body = read(ctx.body(Raw), MessagesBody)
    check_messages(len(body.messages), ctx.pipeline.config.limits)  # before the work of translating them
    return body
