"""The routes of OpenAI's API that store nothing."""

from flask import Blueprint, Response
from msgspec import Raw

from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.fields.reading import read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.api.openai.chat_reply import ChatChunks, LegacyChatChunks, chat_reply
from llm_server.api.openai.completions import (
    CompletionBody,
    CompletionChunks,
    completion_reply,
    completion_request,
)
from llm_server.api.openai.embeddings import EmbeddingBody, embedding_reply, embedding_request
from llm_server.api.openai.models import model_list, model_named
from llm_server.pipeline.resolving import check_messages

blueprint = Blueprint("openai", __name__, url_prefix="/v1")


@blueprint.post("/chat/completions")
def chat() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    body = read(ctx.body(Raw), ChatBody)
    check_messages(len(body.messages), ctx.pipeline.config.limits)  # before the work of translating them
    reply = ctx.submit(chat_request(body, caller.account.name), stream=body.stream)
    if body.stream:
        chunks = LegacyChatChunks if body.legacy else ChatChunks
        return streaming.stream(ctx, reply, chunks(reply.model, ctx.id, body.include_usage))
    return json_response(chat_reply(reply.collect(), reply.model, ctx.id, body.legacy))


@blueprint.post("/completions")
def completions() -> Response:
    ctx = current()
    ctx.authenticate()
    body = read(ctx.body(Raw), CompletionBody)
    reply = ctx.submit(completion_request(body), stream=body.stream)
    if body.stream:
        return streaming.stream(ctx, reply, CompletionChunks(reply.model, ctx.id, body))
    return json_response(completion_reply(reply.collect(), reply.model, ctx.id, body))


@blueprint.post("/embeddings")
def embeddings() -> Response:
    ctx = current()
    ctx.authenticate()
    body = read(ctx.body(Raw), EmbeddingBody)
    reply = ctx.submit(embedding_request(body))
    return json_response(embedding_reply(reply.collect(), reply.model, body))


@blueprint.get("/models")
def models() -> Response:
    ctx = current()
    return json_response(model_list(ctx.pipeline, ctx.authenticate().account))


@blueprint.get("/models/<path:asked>")
def model(asked: str) -> Response:
    ctx = current()
    return json_response(model_named(ctx.pipeline, ctx.authenticate().account, asked))
