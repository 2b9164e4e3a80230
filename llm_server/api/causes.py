"""The cause of a failed request, for its record and its log line. Neither holds the request's text."""

import logging
import re
import time

import msgspec
from msgspec import Struct

from llm_server.accounts.callers import Caller
from llm_server.config import MIB
from llm_server.errors import GatewayError
from llm_server.pipeline.core import Pipeline
from llm_server.prompt.redaction import REMOVED, redact_own_message
from llm_server.runtime.logs import REQUESTS
from llm_server.usage.ledger import MAX_NAME_CHARS, LedgerEntry
from llm_server.usage.tally import counted_as

log = logging.getLogger(REQUESTS)

_MAX_TEXT_CHARS = 700
_MAX_SEARCHED_BYTES = 8 * MIB  # reading a larger body again for its model would hold up other requests
_SECRET = re.compile(r"sk-[0-9a-f]{16,}")  # a key that was pasted in the wrong place


class FailedRequest(Struct, kw_only=True):
    """What a web process knows of a request that failed."""

    id: str
    route: str  # such as "POST /v1/chat/completions"
    account: str
    key: str = ""
    asked_model: str = ""  # if empty, it is looked for in the body
    body: bytes = b""  # as the client sent it, if the request was refused before the queue
    ms: int = 0
    counted: bool = False  # whether usage is to count it


class _NamesModel(Struct):
    model: str = ""


def names_of(caller: Caller | None) -> tuple[str, str]:
    """The account and the key id under which a caller's requests are recorded."""
    if not caller:
        return "", ""
    return counted_as(caller.account.name), caller.key.id if caller.key else ""


def record_failure(pipeline: Pipeline, request: FailedRequest, error: GatewayError) -> str:
    """Put a failure in the ledger, unless the scheduler has. Returns its cause, as the end of a log line."""
    asked = request.asked_model or _model_in(request.body)
    message = error.redacted or redact_own_message(error.message, request.body, (error.param or "", asked))
    entry = LedgerEntry(
        request.id,
        round(time.time() * 1000),
        request.account,
        request.key,
        "",
        error.status,
        error.code,
        total_ms=request.ms,
        backend=error.backend,
        asked_model=_kept(asked, MAX_NAME_CHARS),
        message=_kept(message, _MAX_TEXT_CHARS),
        param=_kept(error.param or "", MAX_NAME_CHARS),
        reason=_kept(error.detail, _MAX_TEXT_CHARS),
        route=_kept(request.route, MAX_NAME_CHARS),
        counted=request.counted,
    )
    if not error.recorded:
        pipeline.heartbeat.record(entry)
    backend = pipeline.config.backends.get(entry.backend)
    cause = {
        "message": entry.message,
        "param": entry.param,
        "asked_model": entry.asked_model,
        "engine": backend.url if backend else "",
        "reason": entry.reason,
    }
    return f" error={error.code}" + "".join(f" {name}={quoted(text)}" for name, text in cause.items() if text)


def report_failure(pipeline: Pipeline, request: FailedRequest, error: GatewayError) -> None:
    """Record and log the failure of a batch line or background response, which has no HTTP request."""
    start = log_line(request.id, request.route, error.status, request.ms, request.account)
    log.info(start + record_failure(pipeline, request, error))


def log_line(id: str, route: str, status: int, ms: int, account: str) -> str:
    method, _, path = route.partition(" ")
    return f"{id} {quoted(method)[1:-1]} {quoted(_kept(path, 200))} {status} {ms}ms account={quoted(account)}"


def quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _kept(text: str, most: int) -> str:
    return _SECRET.sub(REMOVED, text[:most])


def _model_in(body: bytes) -> str:
    if len(body) > _MAX_SEARCHED_BYTES:
        return ""
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=_NamesModel).model
    except (ValueError, RecursionError):
        return ""
