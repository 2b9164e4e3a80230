"""The routes under /v1/document-caches."""

from typing import Any

import msgspec
from flask import Blueprint, Response
from msgspec import Raw

from llm_server.api.body import json_response
from llm_server.api.documents.bodies import AddBody, CreateBody, QueryBody, described, detailed, exported
from llm_server.api.documents.building import build
from llm_server.api.documents.revisions import Revision, empty_cache, revised
from llm_server.api.exchange import Exchange, current
from llm_server.api.fields.reading import read
from llm_server.api.openai.options import request_of
from llm_server.api.openai.replies import usage_of
from llm_server.errors import invalid, unsupported
from llm_server.generation import Message, Usage
from llm_server.store.accounts import Account
from llm_server.store.documents import DocumentCaches

blueprint = Blueprint("documents", __name__, url_prefix="/v1/document-caches")


@blueprint.post("")
def create() -> Response:
    exchange, account, caches = _enter()
    body = read(exchange.body(Raw), CreateBody)
    body.check()
    catalog = exchange.pipeline.catalog
    name = catalog.resolve(body.model, account)
    shown = body.model or exchange.pipeline.config.models[name].shown_as(name)
    if len(shown) > 200 or catalog.split(shown)[1]:
        raise invalid("'model' must be the name of a model, of up to 200 characters and with no @.", "model")
    revision = revised(empty_cache(body, shown), body.documents)
    if not revision.added:
        raise invalid(f"'filters' admit none of the {revision.filtered} documents.", "filters")
    with caches.turn(body.name, exchange.pipeline.config.limits.max_wait_seconds):
        return json_response(_apply(exchange, account, caches, revision))


@blueprint.post("/<name>/documents")
def add(name: str) -> Response:
    exchange, account, caches = _enter()
    body = read(exchange.body(Raw), AddBody)
    with caches.turn(name, exchange.pipeline.config.limits.max_wait_seconds):
        return json_response(_apply(exchange, account, caches, revised(caches.get(name), body.documents)))


@blueprint.post("/<name>/query")
def query(name: str) -> Response:
    exchange, _, _ = _enter()
    body = read(exchange.body(Raw), QueryBody)
    if body.stream or body.n > 1:
        raise unsupported("stream" if body.stream else "n", "use /v1/chat/completions with 'document_cache'")
    if not body.query.strip():
        raise invalid("'query' is empty.", "query")
    body.document_cache = name
    reply = exchange.submit(request_of(body, messages=(Message.of("user", body.query),)))
    result = reply.collect()
    return json_response(
        {
            "object": "document_cache.answer",
            "name": name,
            "model": reply.model,
            "completion": result.choices[0].text,
            "finish_reason": result.choices[0].finish,
            "usage": usage_of(result.usage),
        }
    )


@blueprint.get("")
def listing() -> Response:
    _, _, caches = _enter()
    return json_response({"object": "list", "data": [described(each) for each in caches.summaries()]})


@blueprint.get("/<name>")
def get(name: str) -> Response:
    _, _, caches = _enter()
    return json_response(detailed(caches.get(name)))


@blueprint.get("/<name>/export")
def export(name: str) -> Response:
    _, _, caches = _enter()
    text = msgspec.json.format(msgspec.json.encode(exported(caches.get(name)))) + b"\n"
    return Response(text, content_type="application/json")


@blueprint.delete("/<name>")
def delete(name: str) -> Response:
    _, _, caches = _enter()
    caches.delete(name)
    return json_response({"object": "document_cache.deleted", "name": name, "deleted": True})


def _enter() -> tuple[Exchange, Account, DocumentCaches]:
    exchange = current()
    account = exchange.authenticate(stores=True).account
    return exchange, account, DocumentCaches(exchange.pipeline.store, account.name)


def _apply(
    exchange: Exchange, account: Account, caches: DocumentCaches, revision: Revision
) -> dict[str, Any]:
    cache, usage, catalog = revision.cache, Usage(), exchange.pipeline.catalog
    if revision.added:
        cache, usage = build(
            exchange, caches, cache, catalog.model(catalog.resolve(cache.summary.model, account))
        )
    counts = {"added": revision.added, "filtered": revision.filtered, "duplicates": revision.duplicates}
    return detailed(cache) | counts | {"usage": usage_of(usage)}
