"""The caches' sizes and hit rates, clearing them, and shares. Nothing here deletes what a user stored."""

from flask import Response
from msgspec import Struct

from llm_server.admin.access import guarded, record
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.overview import Window
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.documents.bodies import described
from llm_server.api.paging import query
from llm_server.cache.documents import document_totals
from llm_server.cache.replies import cache_size, clear_cache
from llm_server.cache.shares import Shares
from llm_server.cache.snapshots import clear_snapshots, saved_sizes
from llm_server.usage.aggregation import SPANS
from llm_server.usage.stats import added, stats_of, steps_of

blueprint = guarded("caches")


class OwnedCache(Struct):
    owner: str
    name: str


@blueprint.get("/caches")
def caches() -> Response:
    pipeline, span = current().pipeline, query(Window).span
    store, config = pipeline.store, pipeline.config
    catch_up(pipeline)
    entries, size = cache_size(store)
    states, (document_caches, text_bytes) = saved_sizes(store), document_totals(store)
    return json_response(
        {
            "response": {
                "enabled": config.cache.policy != "off",
                "entries": entries,
                "bytes": size,
                "max_entries": config.cache.max_entries,
                "max_bytes": config.cache.max_bytes,
            },
            "saved": {
                "enabled": config.prompt_cache.enabled,
                "entries": states.prompts,
                "bytes": states.prompt_bytes,
            },
            "document": {
                "entries": states.documents,
                "bytes": states.document_bytes,
                "caches": document_caches,
                "text_bytes": text_bytes,
            },
            "span": span,
            "savings": stats_of(added(step.counters for step in steps_of(store, SPANS[span]))).saved,
        }
    )


@blueprint.delete("/caches/<any(response, saved, document):kind>")
def clear(kind: str) -> Response:
    """For document caches, only the engines' snapshots are erased. They are rebuilt when needed."""
    store = current().pipeline.store
    cleared = (
        clear_cache(store) if kind == "response" else clear_snapshots(store, documents=kind == "document")
    )
    record("clear_cache", kind, f"{cleared} cleared")
    return json_response({"cleared": cleared})


@blueprint.get("/caches/shares")
def shared_caches() -> Response:
    page, shares = query(Page), Shares(current().pipeline.store)
    every = shares.all()
    shown = shares.with_summaries(every[page.offset : page.offset + page.limit])
    rows = [described(each.summary, each.share.owner, each.share) for each in shown]
    return json_response({"shares": rows, "count": len(every)})


@blueprint.post("/caches/unshare")
def unshare() -> Response:
    """The owner keeps the cache."""
    ctx = current()
    cache = ctx.body(OwnedCache)
    if ended := Shares(ctx.pipeline.store).remove(cache.owner, cache.name):
        record("unshare_documents", ended.name, f"of {ended.owner}, with {ended.audience}")
    return json_response({"unshared": ended is not None})
