"""The queue and the backends: looking at them, cancelling, draining and resuming."""

from flask import Response

from llm_server.admin.access import guarded, operator, record
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.api.paging import query
from llm_server.errors import not_found
from llm_server.store.activity import Activity, Job, Load, activity, backend_states, live_workers, owner_of
from llm_server.store.health import set_drained
from llm_server.store.queue import cancel_job
from llm_server.store.tally import counted_as

blueprint = guarded("operations")


def visible_activity(waiting: int = 0) -> Activity:
    """An onlooker does not see the addresses of callers without a key."""
    pipeline = current().pipeline
    now = activity(pipeline.store, pipeline.config, waiting)
    if operator().role != "admin":
        named: list[Job | Load] = [*now.running, *now.waiting, *now.accounts]
        for each in named:
            each.account = counted_as(each.account)
    return now


@blueprint.get("/queue")
def queue() -> Response:
    return json_response(visible_activity(query(Page).limit))


@blueprint.delete("/queue/<job_id>")
def cancel(job_id: str) -> Response:
    store = current().pipeline.store
    whose = owner_of(store, job_id)
    if not whose or not (ended := cancel_job(store, job_id)):
        raise not_found("The job has already ended, or it")
    record("cancel_request", whose.request, f"of {counted_as(whose.account)}")
    return json_response({"cancelled": ended})


@blueprint.get("/backends")
def backends() -> Response:
    pipeline = current().pipeline
    catch_up(pipeline)
    return json_response(
        {
            "backends": backend_states(pipeline.store, pipeline.config),
            "running": visible_activity().running,
            "workers": live_workers(pipeline.store),
        }
    )


@blueprint.post("/backends/<backend_id>/<any(drain, resume):action>")
def drain_or_resume(backend_id: str, action: str) -> Response:
    pipeline = current().pipeline
    if (backend := pipeline.config.backends.get(backend_id)) is None:
        raise not_found(f"The backend {backend_id[:100]!r}")
    set_drained(pipeline.store, backend_id, action == "drain")
    record(f"{action}_backend", backend.url)
    return json_response({"id": backend_id, "drained": action == "drain"})
