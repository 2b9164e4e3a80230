"""Getting into the fair queue, and being put out of it."""

import msgspec
from msgspec import Struct

from llm_server.errors import GatewayError
from llm_server.store.connection import Store
from llm_server.store.orders import Order, job_data

BATCH_PRIORITY = -1000  # below every tier's


class Failure(Struct, frozen=True, omit_defaults=True):
    """A GatewayError on its way through Redis."""

    status: int
    code: str
    message: str
    param: str | None = None
    retry_after: float | None = None

    @classmethod
    def of(cls, error: GatewayError) -> "Failure":
        return cls(error.status, error.code, error.message, error.param, error.retry_after)

    def error(self) -> GatewayError:
        return GatewayError(
            self.status, self.code, self.message, param=self.param, retry_after=self.retry_after
        )


_REVOKED = Failure(401, "invalid_api_key", "The API key has been revoked.")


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
    token_debt: int | None = None
    backlog: tuple[bytes, ...] = ()  # events from before it came: for a hit, all of them


def admit(store: Store, admission: Admission, order: Order, web: str, *, stream: bool) -> Admitted:
    row = store.run("admit", msgspec.json.encode(admission), web, "s" if stream else "p", job_data(order))
    if row[0] == b"hit":
        return Admitted("hit", backlog=(row[1],))
    if row[0] == b"refused":
        raise _refusal(admission, row[1].decode(), row[2] / 1000)
    return Admitted(row[0].decode(), row[1].decode(), row[2], row[3], row[4], tuple(row[5:]))


def no_backend() -> GatewayError:
    message = "No engine for this model is up: it is loading or down, or no worker is running."
    return GatewayError(503, "no_backend", message, retry_after=2)


def _refusal(admission: Admission, limit: str, seconds: float) -> GatewayError:
    if limit == "key":
        return _REVOKED.error()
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


def cancel_job(store: Store, job: str) -> int:
    """End every request that waits on a job. Returns how many did."""
    failure = Failure(410, "request_cancelled", "The operator cancelled this request.")
    return int(store.run("cancel", msgspec.json.encode(failure), "", "", job))


def cancel_account(store: Store, account: str, key: str = "") -> None:
    """End the requests of an account, or of one of its keys, a page at a time."""
    jobs = store.run("jobs_of", account)
    for start in range(0, len(jobs), 200):
        store.run("cancel", msgspec.json.encode(_REVOKED), account, key, *jobs[start : start + 200])


def sweep(store: Store) -> None:
    """Take back expired leases, and end what has waited too long."""
    while store.run("sweep"):
        pass
