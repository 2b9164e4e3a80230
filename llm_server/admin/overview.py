"""The overview's figures, the recent requests and the log of actions."""

from typing import Literal

from flask import Response
from msgspec import Struct, structs

from llm_server.admin.access import guarded
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.operations import visible_activity
from llm_server.admin.paging import Page
from llm_server.admin.usage import used_json
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.api.paging import query
from llm_server.store import audit
from llm_server.store.activity import BackendState, backend_states
from llm_server.store.connection import Store
from llm_server.store.figures import (
    Figures,
    Step,
    added,
    figures_of,
    outcomes,
    percentiles,
    steps_of,
    totals_by_model,
)
from llm_server.store.folding import SPANS, Span
from llm_server.store.ledger import Entry
from llm_server.store.status import Status, has_room, public_status
from llm_server.store.usage import heaviest_today, recent_requests

blueprint = guarded("overview")

LAST_MINUTE = Span(SPANS["5m"].step, 60_000 // SPANS["5m"].step)
HEAVIEST = 8


class Window(Struct):
    span: Literal["5m", "hour", "day", "month"] = "hour"


class RequestFilter(Page):
    search: str = ""
    errors: bool = False


@blueprint.get("/stats")
def stats() -> Response:
    pipeline, span = current().pipeline, query(Window).span
    store, config = pipeline.store, pipeline.config
    catch_up(pipeline)
    status, backends = public_status(store, config), backend_states(store, config)
    steps, minute = steps_of(store, SPANS[span]), steps_of(store, LAST_MINUTE)
    lately, seconds = figures_of(added(step.counters for step in minute)), sum(s.ms for s in minute) / 1000
    full = _out_of_memory(store)
    return json_response(
        {
            "ready": status.ready,
            "problems": full + _problems(status, backends, lately),
            "workers": status.workers,
            "backends": {"up": sum(each.state == "up" for each in backends), "total": len(backends)},
            "slots": sum(each.slots if each.state == "up" else each.busy for each in backends),
            "queue": status.queue,
            "requests_per_second": round(lately.requests / seconds, 3),
            "completion_tokens_per_second": round(lately.completion_tokens / seconds, 3),
            "last_minute": lately,
            "totals": figures_of(added(totals_by_model(store).values())),
            "span": span,
            "window": figures_of(added(step.counters for step in steps)),
            "step_seconds": SPANS[span].step // 1000,
            "series": [_point(step) for step in steps],
            "accounts_now": visible_activity().accounts,
            "accounts_today": [
                {"account": name, **used_json(used)} for name, used in heaviest_today(store, HEAVIEST).items()
            ],
        }
    )


@blueprint.get("/requests")
def requests() -> Response:
    pipeline, wanted = current().pipeline, query(RequestFilter)
    catch_up(pipeline)
    text = wanted.search.strip().casefold()
    found = [
        entry
        for entry in recent_requests(pipeline.store)
        if (entry.status >= 400 or not wanted.errors)
        and text in f"{entry.request} {entry.account} {entry.key} {entry.model} {entry.code}".casefold()
    ]
    page = found[wanted.offset : wanted.offset + wanted.limit]
    return json_response({"requests": [_request(entry) for entry in page], "count": len(found)})


@blueprint.get("/log")
def log() -> Response:
    page = query(Page)
    actions, count = audit.actions(current().pipeline.store, page.offset, page.limit)
    return json_response({"actions": [_action(each) for each in actions], "count": count})


def _out_of_memory(store: Store) -> list[str]:
    if has_room(store):
        return []
    return ["Redis is out of memory, so new requests are refused. Clear a cache or raise its maxmemory."]


def _problems(status: Status, backends: list[BackendState], lately: Figures) -> list[str]:
    if not status.workers:
        return ["No worker is running."]
    problems = [f"No backend is serving {model.id}." for model in status.models if not model.ready]
    problems += [f"{each.url} is {each.state}." for each in backends if each.state != "up"]
    if lately.failed:
        problems.append(f"{lately.failed} of {lately.requests} requests failed in the last minute.")
    return problems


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


def _action(action: audit.Action) -> dict[str, object]:
    return {name: value for name, value in structs.asdict(action).items() if name != "version"}


def _request(entry: Entry) -> dict[str, object]:
    first_token_ms = entry.first_token_ms if entry.first_token_ms >= 0 else None
    return structs.asdict(entry) | {"at": entry.at / 1000, "first_token_ms": first_token_ms}
