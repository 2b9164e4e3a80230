"""The caches' sizes and hit rates, and clearing them. Nothing here deletes what a user has stored."""

from flask import Response

from llm_server.admin.access import guarded, record
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.overview import Window
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.api.paging import query
from llm_server.store.cache import cache_size, clear_cache
from llm_server.store.documents import document_totals
from llm_server.store.figures import added, figures_of, steps_of
from llm_server.store.folding import SPANS
from llm_server.store.states import clear_states, saved_sizes

blueprint = guarded("caches")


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
            "savings": figures_of(added(step.counters for step in steps_of(store, SPANS[span]))).saved,
        }
    )


@blueprint.delete("/caches/<any(response, saved, document):kind>")
def clear(kind: str) -> Response:
    """For document caches only the engines' states go. They are rebuilt from the documents when needed."""
    store = current().pipeline.store
    cleared = clear_cache(store) if kind == "response" else clear_states(store, documents=kind == "document")
    record("clear_cache", kind, f"{cleared} cleared")
    return json_response({"cleared": cleared})
