"""Usage by account, team, model and day, as JSON and CSV."""

from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from functools import lru_cache

from flask import Response
from msgspec import field, structs

from llm_server.admin.access import guarded
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.errors import invalid
from llm_server.usage.daily import (
    Row,
    today,
    total,
    totals_by,
    totals_of,
    usage_of,
    usage_rows,
    usage_summary,
)
from llm_server.usage.spreadsheets import csv_text
from llm_server.usage.tally import ModelUsage

blueprint = guarded("usage")

DEFAULT_DAYS = 30
_EPOCH = date(1970, 1, 1)


class Period(Page):
    first: date | None = field(name="from", default=None)
    last: date | None = field(name="to", default=None)
    account: str = ""
    team: str = ""


def used_json(used: ModelUsage) -> dict[str, float]:
    fields = structs.asdict(used)
    fields["engine_seconds"] = fields.pop("engine_ms") / 1000
    return fields


@lru_cache(maxsize=512)
def day_name(day: int) -> str:
    return (_EPOCH + timedelta(day)).isoformat()


@blueprint.get("/usage")
def usage() -> Response:
    store, period = current().pipeline.store, query(Period)
    first, last = _days(period)
    if period.account:
        rows = usage_of(store, [period.account], first, last, period.team)
        accounts = [period.account] if rows else []
    else:
        rows, accounts = usage_summary(store, first, last, period.team)
    page = totals_of(store, accounts[period.offset : period.offset + period.limit], first, last, period.team)
    days, models = totals_by(rows, lambda row: row.day), totals_by(rows, lambda row: row.model)
    teams = totals_by(rows, lambda row: row.team)
    return json_response(
        {
            "from": day_name(first),
            "to": day_name(last),
            "total": used_json(total(models.values())),
            "accounts": [{"account": name, **used_json(used)} for name, used in page.items()],
            "count": len(accounts),
            "teams": [{"team": name, **used_json(teams[name])} for name in sorted(teams)],
            "models": [{"model": name, **used_json(models[name])} for name in sorted(models)],
            "days": [{"day": day_name(day), **used_json(used)} for day, used in days.items()],
        }
    )


@blueprint.get("/usage.csv")
def usage_csv() -> Response:
    store, period = current().pipeline.store, query(Period)
    first, last = _days(period)
    rows = (
        usage_of(store, [period.account], first, last, period.team)
        if period.account
        else usage_rows(store, first, last, period.team)
    )
    disposition = f'attachment; filename="usage-{day_name(first)}-{day_name(last)}.csv"'
    return Response(_csv(rows), mimetype="text/csv", headers={"content-disposition": disposition})


def _days(period: Period) -> tuple[int, int]:
    """The period's first and last day. Also aggregates pending usage, so that it is included."""
    pipeline = current().pipeline
    last = (period.last - _EPOCH).days if period.last else today(pipeline.store)
    first = (period.first - _EPOCH).days if period.first else max(0, last - DEFAULT_DAYS + 1)
    if first > last:
        raise invalid("'from' is later than 'to'.", "from")
    catch_up(pipeline)
    return first, last


def _csv(rows: Iterable[Row]) -> Iterator[str]:
    # The team comes last, since scripts may read the other columns by their position.
    lines = (
        (day_name(row.day), row.account, row.model, *used_json(row.used).values(), row.team) for row in rows
    )
    return csv_text(("day", "account", "model", *used_json(ModelUsage()), "team"), lines)
