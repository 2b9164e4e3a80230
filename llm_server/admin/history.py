"""The recent requests and the log of actions."""

import re

from flask import Response
from msgspec import structs

from llm_server.admin.access import guarded
from llm_server.admin.bookkeeping import catch_up
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.usage import audit
from llm_server.usage.ids import request_prefix
from llm_server.usage.ledger import LedgerEntry
from llm_server.usage.recent import recent_requests

blueprint = guarded("history")

_STATUS = re.compile(r"[1-5]\d\d")
_MIN_ID_CHARS = 6  # a shorter word would be found in random ids by chance
_MAX_WORDS = 50
# How a page learns that it must show its sign-in form, which is no failure.
_NOT_SIGNED_IN = {(401, "GET /admin/api/session"), (401, "GET /account/api/session")}


class RequestFilter(Page):
    search: str = ""
    errors: bool = False


@blueprint.get("/requests")
def requests() -> Response:
    pipeline, wanted = current().pipeline, query(RequestFilter)
    catch_up(pipeline)
    urls = {id: backend.url for id, backend in pipeline.config.backends.items()}
    found = [
        entry
        for entry in recent_requests(pipeline.store)
        if (entry.status >= 400 or not wanted.errors) and (entry.status, entry.route) not in _NOT_SIGNED_IN
    ]
    if text := wanted.search.strip().casefold():
        found = _search(found, text, urls)
    page = found[wanted.offset : wanted.offset + wanted.limit]
    return json_response({"requests": [_request(entry, urls) for entry in page], "count": len(found)})


@blueprint.get("/log")
def log() -> Response:
    page = query(Page)
    actions, count = audit.actions(current().pipeline.store, page.offset, page.limit)
    return json_response({"actions": [_action(each) for each in actions], "count": count})


def _search(entries: list[LedgerEntry], text: str, urls: dict[str, str]) -> list[LedgerEntry]:
    if _STATUS.fullmatch(text):
        return [entry for entry in entries if text in (str(entry.status), entry.account)]
    if prefix := request_prefix(text):
        return [entry for entry in entries if entry.request.startswith(prefix) or text in entry.route]
    words = text.split()[:_MAX_WORDS]
    return [entry for entry in entries if _has_words(entry, words, urls.get(entry.backend, ""))]


def _has_words(entry: LedgerEntry, words: list[str], engine: str) -> bool:
    names = (entry.account, entry.model, entry.asked_model, engine, entry.route)
    cause = (str(entry.status), entry.code, entry.message, entry.param, entry.reason, entry.ignored_fields)
    text, ids = " ".join(names + cause).casefold(), f"{entry.request} {entry.key} {entry.backend}"
    return all(word in text or (len(word) >= _MIN_ID_CHARS and word in ids) for word in words)


def _request(entry: LedgerEntry, urls: dict[str, str]) -> dict[str, object]:
    fields = structs.asdict(entry)
    del fields["counted"]
    return fields | {
        "at": entry.at / 1000,
        "first_token_ms": entry.first_token_ms if entry.first_token_ms >= 0 else None,
        "asked_model": entry.asked_model or entry.model,
        "engine": urls.get(entry.backend, ""),
    }


def _action(action: audit.Action) -> dict[str, object]:
    return {name: value for name, value in structs.asdict(action).items() if name != "version"}
