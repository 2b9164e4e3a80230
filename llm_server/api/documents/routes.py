"""The routes under /v1/document-caches."""

from typing import Any

import msgspec
from flask import Blueprint, Response
from msgspec import Raw

from llm_server.accounts.keys import Account
from llm_server.api.body import json_response
from llm_server.api.context import RequestContext, current
from llm_server.api.documents.bodies import (
    AddBody,
    CreateBody,
    QueryBody,
    ShareBody,
    described,
    detailed,
    exported,
)
from llm_server.api.documents.building import build
from llm_server.api.documents.revisions import Revision, empty_cache, revised
from llm_server.api.fields.reading import read
from llm_server.api.openai.options import request_of
from llm_server.api.openai.replies import usage_of
from llm_server.cache.documents import NOT_FOUND, DocumentCache, DocumentCaches, Summary, missing_cache
from llm_server.cache.shares import ReadableCaches, Share, Shares
from llm_server.errors import GatewayError, invalid, unsupported
from llm_server.generation import Message, Usage

blueprint = Blueprint("documents", __name__, url_prefix="/v1/document-caches")


@blueprint.post("")
def create() -> Response:
    ctx, account, caches = _authenticated()
    body = read(ctx.body(Raw), CreateBody)
    body.check()
    catalog = ctx.pipeline.catalog
    name = catalog.resolve(body.model, account)
    shown = body.model or ctx.pipeline.config.models[name].shown_as(name)
    if len(shown) > 200 or catalog.split(shown)[1]:
        raise invalid("'model' must be the name of a model, of up to 200 characters and with no @.", "model")
    revision = revised(empty_cache(body, shown), body.documents)
    if not revision.added:
        raise invalid(f"'filters' admit none of the {revision.filtered} documents.", "filters")
    with caches.locked(body.name, ctx.pipeline.config.limits.max_wait_seconds):
        return json_response(_apply(ctx, account, caches, revision))


@blueprint.post("/<name>/documents")
def add(name: str) -> Response:
    ctx, account, caches = _authenticated()
    body = read(ctx.body(Raw), AddBody)
    _owned(ctx, account, name)
    with caches.locked(name, ctx.pipeline.config.limits.max_wait_seconds):
        return json_response(_apply(ctx, account, caches, revised(caches.get(name), body.documents)))


@blueprint.post("/<name>/query")
def query(name: str) -> Response:
    ctx, _, _ = _authenticated()
    body = read(ctx.body(Raw), QueryBody)
    if body.stream or body.n > 1:
        raise unsupported("stream" if body.stream else "n", "use /v1/chat/completions with 'document_cache'")
    if not body.query.strip():
        raise invalid("'query' is empty.", "query")
    body.document_cache = name
    reply = ctx.submit(request_of(body, messages=(Message.of("user", body.query),)))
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
    ctx, account, caches = _authenticated()
    store, summaries = ctx.pipeline.store, caches.summaries()
    shares = Shares(store).of(account.name, [each.name for each in summaries])
    own = [described(each, account.name, share) for each, share in zip(summaries, shares, strict=True)]
    shared = [
        described(each.summary, each.share.owner, each.share)
        for each in ReadableCaches(store, account.name, account.team).shared()
        if each.share.owner != account.name
    ]
    return json_response({"object": "list", "data": own, "shared": shared})


@blueprint.get("/<name>")
def get(name: str) -> Response:
    ctx, account, caches = _authenticated()
    _owned(ctx, account, name)
    return json_response(_detailed(ctx, account, caches.get(name)))


@blueprint.get("/<name>/export")
def export(name: str) -> Response:
    ctx, account, caches = _authenticated()
    _owned(ctx, account, name)
    text = msgspec.json.format(msgspec.json.encode(exported(caches.get(name)))) + b"\n"
    return Response(text, content_type="application/json")


@blueprint.delete("/<name>")
def delete(name: str) -> Response:
    ctx, account, caches = _authenticated()
    _owned(ctx, account, name)
    caches.delete(name)
    return json_response({"object": "document_cache.deleted", "name": name, "deleted": True})


@blueprint.post("/<name>/share")
def share(name: str) -> Response:
    ctx = current()
    caller = ctx.authenticate(stores=True)
    account, team = caller.account, read(ctx.body(Raw), ShareBody).audience()
    summary = _owned(ctx, account, name)
    if team and team != account.team and not (caller.key and caller.key.role == "admin"):
        own = f"This account's team is {account.team!r}" if account.team else "This account is in no team"
        message = f"{own}, and only an admin key can share with another."
        raise GatewayError(403, "not_in_team", message, param="team")
    made = Share(account.name, name, summary.id, team)
    Shares(ctx.pipeline.store).put(made)
    return json_response(described(summary, account.name, made))


@blueprint.delete("/<name>/share")
def unshare(name: str) -> Response:
    ctx, account, _ = _authenticated()
    summary = _owned(ctx, account, name)
    Shares(ctx.pipeline.store).remove(account.name, name)
    return json_response(described(summary, account.name, None))


def _owned(ctx: RequestContext, account: Account, name: str) -> Summary:
    """A cache that is only shared with the account is a 404 too.

    Otherwise a program that makes its cache when it finds none would go on with a stranger's of that name.
    """
    store = ctx.pipeline.store
    if summary := DocumentCaches(store, account.name).summary(name):
        return summary
    if found := ReadableCaches(store, account.name, account.team).share_named(name):
        message = (
            f"This account has no document cache {name!r}. It can ask about the one that {found.owner!r} "
            "shares, but cannot change, inspect or export it."
        )
        raise GatewayError(404, NOT_FOUND, message)
    raise missing_cache(name)


def _detailed(ctx: RequestContext, account: Account, cache: DocumentCache) -> dict[str, Any]:
    (found,) = Shares(ctx.pipeline.store).of(account.name, [cache.summary.name])
    return detailed(cache, account.name, found)


def _authenticated() -> tuple[RequestContext, Account, DocumentCaches]:
    ctx = current()
    account = ctx.authenticate(stores=True).account
    return ctx, account, DocumentCaches(ctx.pipeline.store, account.name)


def _apply(
    ctx: RequestContext, account: Account, caches: DocumentCaches, revision: Revision
) -> dict[str, Any]:
    cache, usage, catalog = revision.cache, Usage(), ctx.pipeline.catalog
    if revision.added:
        assert ctx.caller
        model = ctx.pipeline.loaded_model(catalog.resolve(cache.summary.model, account), ctx.caller)
        cache, usage = build(ctx, caches, cache, model)
    counts = {"added": revision.added, "filtered": revision.filtered, "duplicates": revision.duplicates}
    return _detailed(ctx, account, cache) | counts | {"usage": usage_of(usage)}
