"""Getting into the fair queue, or an answer without it."""

import msgspec
from msgspec import Struct

from llm_server.errors import GatewayError
from llm_server.store.callers import Caller, WrongPresumptionError
from llm_server.store.connection import Store
from llm_server.store.orders import Order, job_data
from llm_server.store.queue import REVOKED, no_backend

BATCH_PRIORITY = -1000  # below every tier's


class CacheBounds(Struct, frozen=True):
    ttl: int  # milliseconds
    max_entries: int
    max_bytes: int


class Admission(Struct, kw_only=True, omit_defaults=True):
    """All that the scheduler knows of a job, which is none of its text. A limit of 0 is no limit."""

    id: str
    request: str
    account: str
    key: str
    model: str
    pool: str
    unfit: str  # the model's backends that cannot run it, each followed by a comma
    prefixes: str  # "digest:tokens ...", longest first
    prompt: int  # tokens, estimated
    output: int  # tokens, at most
    reserved: int  # tokens held against the limits until it ends
    priority: int
    weight: float
    slack: int
    per_minute: int
    per_day: int
    max_running: int
    max_waiting: int
    max_queue: int
    max_wait: int  # milliseconds
    batch: bool = False
    embeds: bool = False
    entry: str = ""  # its name in the response cache
    read: bool = False
    share: bool = False
    store: CacheBounds | None = None


class Admitted(Struct, frozen=True):
    cache: str  # hit, shared, miss or bypass
    job: str = ""
    ahead: int = 0
    wait_ms: int = 0
    backlog: tuple[bytes, ...] = ()  # events from before it came: for a hit, all of them


def admit(
    store: Store, admission: Admission, order: Order, web: str, caller: Caller, *, stream: bool
) -> Admitted:
    """Also brings the caller's debts up to date, and settles its presumption if it has one."""
    presumption, caller.presumption = caller.presumption or (), None
    answer = store.run(
        "admit", msgspec.json.encode(admission), web, "s" if stream else "p", job_data(order), *presumption
    )
    if answer is None:
        raise WrongPresumptionError
    requests, caller.token_debt, row = answer
    caller.request_debt = float(requests or caller.request_debt)
    if row[0] == b"hit":
        return Admitted("hit", backlog=(row[1],))
    if row[0] == b"refused":
        raise _refusal(admission, row[1].decode(), row[2] / 1000)
    return Admitted(row[0].decode(), row[1].decode(), row[2], row[3], tuple(row[4:]))


def _refusal(admission: Admission, limit: str, seconds: float) -> GatewayError:
    if limit == "key":
        return REVOKED.error()
    if limit == "backend":
        return no_backend()
    if limit == "max_queue":
        message = f"The queue is full (max_queue is {admission.max_queue}). Try again later."
        return GatewayError(429, "queue_full", message, retry_after=seconds)
    if limit == "max_waiting":
        message = f"Too many of this account's requests are waiting: max_waiting is {admission.max_waiting}."
        return GatewayError(429, "rate_limit_exceeded", message, retry_after=seconds)
    most = admission.per_day if limit == "tokens_per_day" else admission.per_minute
    needs = f"{limit} is {most}, and this request may use {admission.reserved}"
    if admission.reserved > most:
        message = f"Request too large: {needs}. Shorten it or lower max_tokens."
        return GatewayError(429, "request_too_large", message, retry_after=seconds)
    return GatewayError(429, "rate_limit_exceeded", f"Rate limit reached: {needs}.", retry_after=seconds)
