"""The overview's figures."""

from typing import Literal

from flask import Response
from msgspec import Struct

from llm_server.admin.access import guarded
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.operations import visible_activity
from llm_server.admin.problems import LONG_QUEUE, problems
from llm_server.admin.usage import used_json
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.scheduler.activity import backend_views
from llm_server.scheduler.backends import COLD
from llm_server.scheduler.status import public_status
from llm_server.usage.aggregation import SPANS, Span
from llm_server.usage.daily import heaviest_today
from llm_server.usage.stats import (
    Step,
    added,
    outcomes,
    percentiles,
    stats_of,
    steps_of,
    totals_by_model,
)

blueprint = guarded("overview")

LAST_MINUTE = Span(SPANS["5m"].step, 60_000 // SPANS["5m"].step)
HEAVIEST = 8


class Window(Struct):
    span: Literal["5m", "hour", "day", "month"] = "hour"


@blueprint.get("/stats")
def stats() -> Response:
    pipeline, span = current().pipeline, query(Window).span
    store, config = pipeline.store, pipeline.config
    catch_up(pipeline)
    status, backends = public_status(store, config), backend_views(store, config)
    steps, minute = steps_of(store, SPANS[span]), steps_of(store, LAST_MINUTE)
    lately, seconds = stats_of(added(step.counters for step in minute)), sum(s.ms for s in minute) / 1000
    activity = visible_activity(LONG_QUEUE)
    warnings = problems(store, status, backends, lately, activity)
    return json_response(
        {
            "ready": status.ready,
            "problems": [each.text for each in warnings],
            "warnings": warnings,
            "workers": status.workers,
            "backends": {
                "up": sum(each.state == "up" for each in backends),
                "total": sum(each.state not in COLD for each in backends),
            },
            "slots": sum(each.slots if each.state == "up" else each.busy for each in backends),
            "queue": status.queue,
            "requests_per_second": round(lately.requests / seconds, 3),
            "completion_tokens_per_second": round(lately.completion_tokens / seconds, 3),
            "last_minute": lately,
            "totals": stats_of(added(totals_by_model(store).values())),
            "span": span,
            "window": stats_of(added(step.counters for step in steps)),
            "step_seconds": SPANS[span].step // 1000,
            "series": [_point(step) for step in steps],
            "accounts_now": activity.accounts,
            "accounts_today": [
                {"account": name, **used_json(used)} for name, used in heaviest_today(store, HEAVIEST).items()
            ],
        }
    )


def _point(step: Step) -> dict[str, float | None]:
    # A step that has only just begun would turn one request into a spike.
    counters, seconds = step.counters, max(step.ms / 1000, 2.5)
    ends = outcomes(counters)
    wait, first = percentiles(counters, "wait"), percentiles(counters, "first_token")
    return {
        "at": step.start // 1000,
        "waiting": counters["peak_waiting"],
        "estimated_wait_sec": counters["peak_estimate_ms"] / 1000,
        "busy_slots": round(counters["busy_ms"] / max(step.ms, 1), 3),
        "requests_per_second": sum(ends.values()) / seconds,
        "prompt_tokens_per_second": counters["prompt_tokens"] / seconds,
        "completion_tokens_per_second": counters["completion_tokens"] / seconds,
        "refused": ends["refused"],
        "failed": ends["failed"],
        "wait_p50": wait.p50,
        "wait_p95": wait.p95,
        "first_token_p50": first.p50,
        "first_token_p95": first.p95,
    }
