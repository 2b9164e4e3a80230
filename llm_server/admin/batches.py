"""Every account's unfinished batches: listing and cancelling them."""

from flask import Response

from llm_server.admin.access import guarded, record
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.records.batches import Batches, BatchSummary

blueprint = guarded("batches")


class Search(Page):
    account: str = ""


@blueprint.get("/batches")
def unfinished() -> Response:
    wanted, batches = query(Search), _batches()
    ids = batches.active_ids(wanted.account)
    page = batches.summaries(ids[wanted.offset : wanted.offset + wanted.limit])
    return json_response({"batches": page, "count": len(ids)})


@blueprint.post("/batches/<batch_id>/cancel")
def cancel(batch_id: str) -> Response:
    batch, changed = _batches().cancel_for_operator(batch_id)
    if changed:
        record("cancel_batch", batch.id, f"of {batch.account}")
    return json_response(BatchSummary.of(batch))


def _batches() -> Batches:
    pipeline = current().pipeline
    return Batches(pipeline.store, pipeline.config)
