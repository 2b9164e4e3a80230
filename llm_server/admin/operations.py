"""The queue and the backends: looking at them, cancelling, draining and resuming."""

from collections.abc import Sequence

from flask import Response
from msgspec import Struct, structs

from llm_server.admin.access import guarded, operator, record
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.errors import invalid, not_found
from llm_server.scheduler.activity import (
    Activity,
    JobView,
    Load,
    WaitingJob,
    activity,
    backend_views,
    find_job,
    live_workers,
    waiting_jobs,
)
from llm_server.scheduler.backends import set_drained
from llm_server.scheduler.cancellation import cancel_account, cancel_job
from llm_server.scheduler.failures import CANCELLED
from llm_server.usage.tally import counted_as

blueprint = guarded("operations")


class JobFilter(Page):
    search: str = ""


class OfAccount(Struct, forbid_unknown_fields=True):
    account: str


def visible_activity(waiting: int = 0, only: Sequence[str] = ()) -> Activity:
    pipeline = current().pipeline
    now = activity(pipeline.store, pipeline.config, waiting, only)
    named: list[JobView | Load] = [*now.running, *now.waiting, *now.accounts]
    for each in named:
        each.account = _visible_name(each.account)
    return now


def _visible_name(account: str) -> str:
    """An onlooker does not see the addresses of callers without a key."""
    return account if operator().role == "admin" else counted_as(account)


@blueprint.get("/queue")
def queue() -> Response:
    wanted = query(JobFilter)
    text = wanted.search.strip().casefold()
    if not (text or wanted.offset):  # the first page needs no look at every job
        now = visible_activity(wanted.limit)
        return json_response(structs.asdict(now) | {"count": now.waiting_count - now.paused_count})

    def matches(job: JobView | WaitingJob) -> bool:
        return text in f"{_visible_name(job.account)}\n{job.model}".casefold() or text == job.request

    found = [job for job in waiting_jobs(current().pipeline.store) if matches(job)]
    paused = [job.id for job in found if job.state == "paused"]
    fresh = [job.id for job in found if job.state != "paused"]
    now = visible_activity(only=fresh[wanted.offset : wanted.offset + wanted.limit] + paused[: wanted.limit])
    shown = {"running": list(filter(matches, now.running)), "paused_count": len(paused), "count": len(fresh)}
    return json_response(structs.asdict(now) | shown)


@blueprint.post("/queue/cancel")
def cancel_all() -> Response:
    """The name is in the body, since one such as ".." or "a/b" cannot be part of a path."""
    if not (account := current().body(OfAccount).account):
        raise invalid("Name an account.", "account")
    if ended := cancel_account(current().pipeline.store, account, failure=CANCELLED):
        record("cancel_requests", counted_as(account), f"requests: {ended}")
    return json_response({"cancelled": ended})


@blueprint.delete("/queue/<job_id>")
def cancel(job_id: str) -> Response:
    store = current().pipeline.store
    job = find_job(store, job_id)
    if not job or not (ended := cancel_job(store, job_id)):
        raise not_found("The job has already ended, or it")
    record("cancel_request", job.request, f"of {counted_as(job.account)}")
    return json_response({"cancelled": ended})


@blueprint.get("/backends")
def backends() -> Response:
    pipeline = current().pipeline
    catch_up(pipeline)
    return json_response(
        {
            "backends": backend_views(pipeline.store, pipeline.config),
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
