"""The routes of Ollama's API."""

import time
from typing import NoReturn, TypeVar

from flask import Blueprint, Response
from msgspec import Raw

from llm_server.accounts.keys import Account
from llm_server.api import streaming
from llm_server.api.body import json_response
from llm_server.api.context import NO_KEY, RequestContext, current
from llm_server.api.failures import openai_shape, use_error_shape
from llm_server.api.fields.reading import Fields, read
from llm_server.api.json_pieces import lazy_array
from llm_server.api.ollama import models
from llm_server.api.ollama.reply import Lines, error_shape
from llm_server.api.ollama.request import (
    ChatBody,
    EmbedBody,
    GenerateBody,
    ModelFields,
    ReplyFields,
    chat_request,
    embed_request,
    generate_request,
)
from llm_server.api.openai.embeddings import check_dimensions, floats, shortened
from llm_server.errors import GatewayError, missing, not_found
from llm_server.generation import Request
from llm_server.pipeline.listing import listed_names
from llm_server.pipeline.resolving import check_messages

B = TypeVar("B", bound=ModelFields)

VERSION = "0.12.11"  # the first Ollama with all the fields that are taken here; clients check for a least one
MAX_KEYLESS_BYTES = 4096  # of the body of /api/show, which no rate limit covers without a key

blueprint = Blueprint("ollama", __name__)
use_error_shape(blueprint, "/api/v1/", openai_shape)  # one of OpenAI's clients, with a wrong base URL
use_error_shape(blueprint, "/api/", error_shape)


class ShowBody(Fields, kw_only=True):
    model: str = ""
    name: str = ""  # the older spelling


@blueprint.route("/", methods=["HEAD"])
def heartbeat() -> Response:
    """The command line asks this before every command, so it answers even with the status page off."""
    return Response(content_type="text/html; charset=utf-8")


@blueprint.get("/api/version")
def version() -> Response:
    return json_response({"version": VERSION})


@blueprint.get("/api/tags")
def tags() -> Response:
    ctx = current()
    names = _public_names(ctx) or listed_names(ctx.pipeline, ctx.authenticate().account)
    return json_response({"models": [models.listed(shown) for shown in names]})


@blueprint.get("/api/ps")
def ps() -> Response:
    ctx = current()
    catalog = ctx.pipeline.catalog
    return json_response({"models": models.running(catalog, catalog.names_for(ctx.authenticate().account))})


@blueprint.post("/api/show")
def show() -> Response:
    ctx = current()
    catalog = ctx.pipeline.catalog
    public = _public_names(ctx) if 0 < ctx.length <= MAX_KEYLESS_BYTES else {}
    account = None if public else ctx.authenticate().account
    body = read(ctx.body(Raw), ShowBody)
    if not (asked := body.model or body.name):
        raise missing("model")
    asked = _untagged(asked, catalog.names_for(account) if account else public)
    name = catalog.resolve(catalog.split(asked)[0], account) if account else public.get(asked)
    if not name:
        raise not_found(f"The model {asked[:200]!r}", "model", "model_not_found")
    return json_response(models.described(catalog, asked, name))


@blueprint.post("/api/chat")
def chat() -> Response:
    ctx = current()
    body, account = _body(ctx, ChatBody)
    check_messages(len(body.messages), ctx.pipeline.config.limits)  # before the work of translating them
    if not body.messages:
        return _load(ctx, body, account)
    return _answer(ctx, body, chat_request(body, account.name))


@blueprint.post("/api/generate")
def generate() -> Response:
    ctx = current()
    body, account = _body(ctx, GenerateBody)
    if not (body.prompt or body.suffix or body.images):
        return _load(ctx, body, account)
    return _answer(ctx, body, generate_request(body))


@blueprint.post("/api/embed")
def embed() -> Response:
    ctx, started = current(), time.monotonic_ns()
    body, account = _body(ctx, EmbedBody)
    if not body.input:
        ctx.pipeline.catalog.resolve(body.model, account)
        return json_response({"model": body.model, "embeddings": []})
    reply = ctx.submit(embed_request(body))
    result = reply.collect()
    check_dimensions(result, body.dimensions)
    vectors = lazy_array(lambda _, choice: floats(shortened(choice.vector, body.dimensions)), result.choices)
    usage = {"total_duration": time.monotonic_ns() - started, "prompt_eval_count": result.usage.prompt_tokens}
    return json_response({"model": reply.model, "embeddings": vectors, "load_duration": 0, **usage})


@blueprint.post("/api/embeddings")
def embeddings() -> Response:
    ctx = current()
    body, _ = _body(ctx, EmbedBody)
    if not body.prompt:
        raise missing("prompt")
    body.input = body.prompt
    return json_response({"embedding": floats(ctx.submit(embed_request(body)).collect().choices[0].vector)})


@blueprint.post("/api/<any(pull, push, create, copy):action>")
@blueprint.delete("/api/<any(delete):action>")
def manage(action: str) -> Response:
    _refuse(action)


@blueprint.route("/api/blobs/<digest>", methods=["HEAD", "POST"])
def blobs(digest: str) -> Response:
    _refuse("create")


def _refuse(action: str) -> NoReturn:
    message = f"You cannot {action} models here: the operator of this server chooses them. See `ollama list`."
    raise GatewayError(403, "models_are_managed", message)


def _public_names(ctx: RequestContext) -> dict[str, str]:
    """For a caller with no key and no anonymous tier: the models that the status page shows to anyone.

    Copilot asks for the list and each model's details without its key.
    """
    config = ctx.pipeline.config
    if ctx.secret.lower() not in NO_KEY or config.auth.anonymous_tier or not config.server.public_status:
        return {}
    return {model.shown_as(name): name for name, model in config.models.items()}


def _untagged(asked: str, names: dict[str, str]) -> str:
    """To Ollama's clients NAME and NAME:latest are one model."""
    return asked if asked in names else asked.removesuffix(":latest")


def _body(ctx: RequestContext, shape: type[B]) -> tuple[B, Account]:
    account = ctx.authenticate().account
    body = read(ctx.body(Raw), shape)
    if body.model.endswith(":latest"):
        body.model = _untagged(body.model, ctx.pipeline.catalog.names_for(account))
    return body, account


def _load(ctx: RequestContext, body: ReplyFields, account: Account) -> Response:
    """A request with no prompt asks to load its model, or with a `keep_alive` of 0 to unload it."""
    catalog = ctx.pipeline.catalog
    catalog.resolve(catalog.split(body.model)[0], account)
    if body.keep_alive in (0, "0", "0s", "0m"):
        _refuse("unload")
    return json_response(Lines(body.model, chat=isinstance(body, ChatBody)).loaded())


def _answer(ctx: RequestContext, body: ReplyFields, request: Request) -> Response:
    lines = Lines(body.model, chat=isinstance(body, ChatBody))
    reply = ctx.submit(request, stream=body.stream)
    lines.model = reply.model
    if not body.stream:
        return json_response(lines.whole(reply.collect()))
    response = streaming.stream(ctx, reply, lines, lines.waiting)
    response.content_type = "application/x-ndjson"
    return response
