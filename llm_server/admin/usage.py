"""Usage by account, model and day, as JSON and CSV."""

import csv
import io
import operator
from collections.abc import Hashable, Iterable, Iterator
from datetime import date, timedelta
from functools import lru_cache
from itertools import islice
from typing import TypeVar

from flask import Response
from msgspec import field, structs

from llm_server.admin.access import guarded
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.query import Page, query
from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.errors import invalid
from llm_server.store.tally import Used
from llm_server.store.usage import Row, today, total, usage_of, usage_rows

blueprint = guarded("usage")

T = TypeVar("T", bound=Hashable)
USUAL_DAYS = 30
_EPOCH = date(1970, 1, 1)


class Period(Page):
    first: date | None = field(name="from", default=None)
    last: date | None = field(name="to", default=None)
    account: str = ""


def used_json(used: Used) -> dict[str, float]:
    fields = structs.asdict(used)
    fields["engine_seconds"] = fields.pop("engine_ms") / 1000
    return fields


@lru_cache(maxsize=512)
def day_name(day: int) -> str:
    return (_EPOCH + timedelta(day)).isoformat()


@blueprint.get("/usage")
def usage() -> Response:
    period = query(Period)
    first, last, rows = _rows(period)
    accounts: dict[str, tuple[int, ...]] = {}
    cells: dict[tuple[int, str], tuple[int, ...]] = {}
    for day, account, model, used in rows:
        amounts = structs.astuple(used)
        _add(accounts, account, amounts)
        _add(cells, (day, model), amounts)
    days: dict[int, tuple[int, ...]] = {}
    models: dict[str, tuple[int, ...]] = {}
    for (day, model), amounts in cells.items():
        _add(days, day, amounts)
        _add(models, model, amounts)
    page = _most_first(accounts)[period.offset : period.offset + period.limit]
    return json_response(
        {
            "from": day_name(first),
            "to": day_name(last),
            "total": used_json(total(Used(*amounts) for amounts in models.values())),
            "accounts": [{"account": name, **used_json(used)} for name, used in page],
            "count": len(accounts),
            "models": [{"model": name, **used_json(used)} for name, used in _most_first(models)],
            "days": [{"day": day_name(day), **used_json(Used(*days[day]))} for day in sorted(days)],
        }
    )


@blueprint.get("/usage.csv")
def usage_csv() -> Response:
    first, last, rows = _rows(query(Period))
    disposition = f'attachment; filename="usage-{day_name(first)}-{day_name(last)}.csv"'
    return Response(_csv(rows), mimetype="text/csv", headers={"content-disposition": disposition})


def _rows(period: Period) -> tuple[int, int, Iterable[Row]]:
    pipeline = current().pipeline
    last = (period.last - _EPOCH).days if period.last else today(pipeline.store)
    first = (period.first - _EPOCH).days if period.first else max(0, last - USUAL_DAYS + 1)
    if first > last:
        raise invalid("'from' is later than 'to'.", "from")
    catch_up(pipeline)
    if period.account:
        return first, last, usage_of(pipeline.store, [period.account], first, last)
    return first, last, usage_rows(pipeline.store, first, last)


def _add(sums: dict[T, tuple[int, ...]], name: T, amounts: tuple[int, ...]) -> None:
    before = sums.get(name)
    sums[name] = tuple(map(operator.add, before, amounts)) if before else amounts


def _most_first(sums: dict[str, tuple[int, ...]]) -> list[tuple[str, Used]]:
    pairs = [(name, Used(*amounts)) for name, amounts in sums.items()]
    return sorted(pairs, key=lambda pair: -pair[1].prompt_tokens - pair[1].completion_tokens)


def _csv(rows: Iterable[Row]) -> Iterator[str]:
    lines = (
        (day_name(day), _as_text(account), _as_text(model), *used_json(used).values())
        for day, account, model, used in rows
    )
    chunk: list[tuple[object, ...]] = [("day", "account", "model", *used_json(Used()))]
    while chunk:
        text = io.StringIO()
        csv.writer(text).writerows(chunk)
        yield text.getvalue()
        chunk = list(islice(lines, 500))


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "'")) else name
