"""The routes of Anthropic's Messages API."""

from flask import Blueprint, Response
from msgspec import Raw

from llm_server.api import streaming
from llm_server.api.anthropic.reply import MessageEvents, error_shape, message_reply
from llm_server.api.anthropic.request import MessagesBody, messages_request
from llm_server.api.body import json_response
from llm_server.api.exchange import Exchange, current
from llm_server.api.failures import use_error_shape
from llm_server.api.fields.reading import read
from llm_server.documents import infos_for
from llm_server.generation import Choice, Work
from llm_server.prompt.prepare import whole_call
from llm_server.terms import check_messages

MOST_COUNTED = 500_000  # tokens; a longer prompt would hold an engine's tokenizer for seconds

blueprint = Blueprint("anthropic", __name__, url_prefix="/v1/messages")
use_error_shape(blueprint, "/v1/messages", lambda error: error_shape(error, current().id))


@blueprint.after_request
def name_request(response: Response) -> Response:
    response.headers["request-id"] = current().id
    return response


@blueprint.post("")
def messages() -> Response:
    exchange = current()
    exchange.authenticate()
    body = _body(exchange)
    reply = exchange.submit(messages_request(body), stream=body.stream)
    if body.stream:
        return streaming.stream(exchange, reply, MessageEvents(reply.model, exchange.id))
    result = reply.collect()
    if body.warms_only:
        result.choices = [Choice(finish="length")]
    return json_response(message_reply(result, reply.model))


@blueprint.post("/count_tokens")
def count_tokens() -> Response:
    exchange = current()
    pipeline, caller = exchange.pipeline, exchange.authenticate()
    request, model = pipeline.resolve(messages_request(_body(exchange)), caller)
    call = whole_call(request, model.config, pipeline.config.cache, infos_for(request, model))
    model.unfit_for(Work((call,)))  # raises the refusal that /v1/messages would give
    tokens = pipeline.tokenizer.estimate_call(call)
    if model.counter and tokens <= MOST_COUNTED:
        tokens = model.counter(call)
    return json_response({"input_tokens": tokens})


def _body(exchange: Exchange) -> MessagesBody:
    body = read(exchange.body(Raw), MessagesBody)
    check_messages(len(body.messages), exchange.pipeline.config.limits)  # before the work of translating them
    return body
