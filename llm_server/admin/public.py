"""The status page and its JSON, for the endpoint's users. They name no account, address or backend."""

import math
from contextlib import suppress

from flask import Blueprint, Response, abort, render_template
from msgspec import structs

from llm_server.accounts.account import Account
from llm_server.accounts.callers import Caller
from llm_server.accounts.teams import Teams
from llm_server.admin.usage import DEFAULT_DAYS, day_name, used_json
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.config import ANONYMOUS
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.listing import chat_models, listed_names
from llm_server.scheduler.status import public_status
from llm_server.store.connection import Store, StoreError
from llm_server.usage.aggregation import aggregate
from llm_server.usage.daily import charged_today, today, total, totals_by, usage_of

blueprint = Blueprint("public", __name__)


@blueprint.before_request
def _only_if_public() -> None:
    if not current().pipeline.config.server.public_status:
        abort(404)


@blueprint.get("/")
def page() -> str:
    pipeline = current().pipeline
    config, status = pipeline.config, None
    if pipeline.heartbeat.alive:
        with suppress(StoreError):  # the page says that the service is down, and still tells how to connect
            status = public_status(pipeline.store, config)
    tier = config.auth.anonymous_tier
    models = chat_models(pipeline, Account(ANONYMOUS, tier) if tier else None)
    return render_template("status.html", status=status, chat_models=models, open=bool(tier))


@blueprint.get("/stats")
def stats() -> Response:
    pipeline = current().pipeline
    pipeline.heartbeat.check()
    return json_response(public_status(pipeline.store, pipeline.config))


@blueprint.get("/stats/me")
def own_limits_and_usage() -> Response:
    ctx = current()
    caller = ctx.authenticate()
    aggregate(ctx.pipeline.store)
    return json_response(limits_and_usage(ctx.pipeline, caller))


def limits_and_usage(pipeline: Pipeline, caller: Caller) -> dict[str, object]:
    store, name, tier = pipeline.store, caller.account.name, caller.tier
    last = today(store)
    days = totals_by(usage_of(store, [name], last - DEFAULT_DAYS + 1, last), lambda row: row.day)
    return {
        "account": None if caller.anonymous else name,
        "tier": caller.account.tier,
        "expires": (caller.key and caller.key.expires) or None,
        "models": list(listed_names(pipeline, caller.account)),
        "chat_models": chat_models(pipeline, caller.account),
        "limits": {
            k: v for k, v in structs.asdict(tier).items() if k not in ("weight", "priority", "models")
        },
        "in_use": {
            "requests_per_minute": math.ceil(caller.request_debt),
            "tokens_per_minute": caller.token_debt,
            "tokens_per_day": charged_today(store, name),
        },
        "team_budget": _team_budget(store, caller),
        "total": used_json(total(days.values())),
        "days": [{"day": day_name(day), **used_json(used)} for day, used in days.items()],
    }


def _team_budget(store: Store, caller: Caller) -> dict[str, object] | None:
    if not (caller.team and caller.team.budget):
        return None
    (team,) = Teams(store).listings([caller.team])
    return {"team": team.name, "tokens": team.budget, "period": team.period, "used": team.used}
