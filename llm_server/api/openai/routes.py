"""The routes of OpenAI's API that store nothing."""

from flask import Blueprint, Response
from msgspec import Raw

from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.api.fields.reading import read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.api.openai.chat_reply import ChatChunks, chat_reply
from llm_server.api.openai.completions import (
    CompletionBody,
    CompletionChunks,
    completion_reply,
    completion_request,
)
from llm_server.api.openai.embeddings import EmbeddingBody, embedding_reply, embedding_request
from llm_server.api.openai.models import model_entry, model_list
from llm_server.api.openai.repeats import whole_reply
from llm_server.api.regulars import presuming
from llm_server.terms import check_messages

blueprint = Blueprint("openai", __name__, url_prefix="/v1")


@blueprint.post("/chat/completions")
@presuming
def chat() -> Response:
    exchange = current()
    exchange.authenticate()
    body = read(exchange.body(Raw), ChatBody)
    check_messages(len(body.messages), exchange.pipeline.config.limits)  # before the work of translating them
    reply = exchange.submit(chat_request(body), stream=body.stream)
    if body.stream:
        return streaming.stream(exchange, reply, ChatChunks(reply.model, body.include_usage))
    return whole_reply(exchange, chat_reply(reply.collect(), reply.model))


@blueprint.post("/completions")
@presuming
def completions() -> Response:
    exchange = current()
    exchange.authenticate()
    body = read(exchange.body(Raw), CompletionBody)
    reply = exchange.submit(completion_request(body), stream=body.stream)
    if body.stream:
        return streaming.stream(exchange, reply, CompletionChunks(reply.model, body))
    return whole_reply(exchange, completion_reply(reply.collect(), reply.model, body))


@blueprint.post("/embeddings")
@presuming
def embeddings() -> Response:
    exchange = current()
    exchange.authenticate()
    body = read(exchange.body(Raw), EmbeddingBody)
    reply = exchange.submit(embedding_request(body))
    return whole_reply(exchange, embedding_reply(reply.collect(), reply.model, body))


@blueprint.get("/models")
def models() -> Response:
    exchange = current()
    return json_response(model_list(exchange.pipeline.catalog, exchange.authenticate().account))


@blueprint.get("/models/<path:asked>")
def model(asked: str) -> Response:
    exchange = current()
    catalog = exchange.pipeline.catalog
    name = catalog.resolve(asked, exchange.authenticate().account)
    return json_response(model_entry(catalog, asked, name))
