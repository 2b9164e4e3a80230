"""The status page and its JSON, for the endpoint's users. They name no account, address or backend."""

import math
from contextlib import suppress

from flask import Blueprint, Response, abort, render_template
from msgspec import structs

from llm_server.admin.usage import USUAL_DAYS, day_name, used_json
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.store.connection import StoreError
from llm_server.store.folding import fold
from llm_server.store.status import public_status
from llm_server.store.usage import charged_today, today, total, totals_by, usage_of

blueprint = Blueprint("public", __name__)


@blueprint.before_request
def _only_if_public() -> None:
    if not current().pipeline.config.server.public_status:
        abort(404)


@blueprint.get("/")
def page() -> str:
    pipeline = current().pipeline
    config, status = pipeline.config, None
    if pipeline.presence.alive:
        with suppress(StoreError):  # the page says that the service is down, and still tells how to connect
            status = public_status(pipeline.store, config)
    example = next((model.shown_as(name) for name, model in config.models.items()), "MODEL")
    return render_template(
        "status.html", status=status, example=example, open=bool(config.auth.anonymous_tier)
    )


@blueprint.get("/stats")
def stats() -> Response:
    pipeline = current().pipeline
    pipeline.presence.check()
    return json_response(public_status(pipeline.store, pipeline.config))


@blueprint.get("/stats/me")
def own_limits_and_usage() -> Response:
    exchange = current()
    pipeline, caller = exchange.pipeline, exchange.authenticate()
    store, name, tier = pipeline.store, caller.account.name, caller.tier
    fold(store)
    last = today(store)
    days = totals_by(usage_of(store, [name], last - USUAL_DAYS + 1, last), lambda row: row[0])
    return json_response(
        {
            "account": None if caller.anonymous else name,
            "tier": caller.account.tier,
            "expires": (caller.key and caller.key.expires) or None,
            "models": list(pipeline.catalog.names_for(caller.account)),
            "limits": {k: v for k, v in structs.asdict(tier).items() if k not in ("weight", "priority")},
            "in_use": {
                "requests_per_minute": math.ceil(caller.request_debt),
                "tokens_per_minute": caller.token_debt,
                "tokens_per_day": charged_today(store, name),
            },
            "total": used_json(total(days.values())),
            "days": [{"day": day_name(day), **used_json(used)} for day, used in days.items()],
        }
    )
