"""Getting into the fair queue, or an answer without it."""

from typing import Literal

from msgspec import Struct

from llm_server.errors import GatewayError
from llm_server.runtime.pacing import before_pass_over
from llm_server.scheduler.failures import NO_BACKEND, REVOKED
from llm_server.scheduler.job import EventLog, Job
from llm_server.scheduler.payload import JobPayload, job_data
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store
from llm_server.store.pieces import PIECE_BYTES, PiecesLost
from llm_server.store.scripts import Blob

Refusal = Literal[
    "revoked",
    "backend",
    "max_queue",
    "max_queued_bytes",
    "max_waiting",
    "tokens_per_day",
    "tokens_per_minute",
    "team_budget",
]


class Admission(Struct, kw_only=True, omit_defaults=True):
    """A job, and what matters only at the moment when it is admitted."""

    job: Job
    needed_tokens: int  # the room that its account's limits must have
    read_cache: bool = False
    max_waiting: int  # for its account; 0 is no limit
    max_queue: int
    max_queued_bytes: int  # for its account
    max_wait: int  # milliseconds
    asked_model: str = ""  # for the ledger: the client's name for the model, if it is not the job's
    prepared_ms: int = 0  # and the time since the request arrived
    ignored_fields: str = ""  # and the preferences that were left out


class Admitted(Struct, frozen=True):
    cache: Literal["hit", "shared", "miss", "bypass", ""] = ""  # empty if it was refused
    job: str = ""
    ahead: int = 0
    wait_ms: int = 0
    # The events from before it came, which for a hit are all: those of the log, and then the backlog.
    log: EventLog | None = None
    backlog: tuple[Blob, ...] = ()
    wants_payload: bool = False  # nothing refuses it so far, and its large payload is to be uploaded
    token_debt: int = 0  # how much of tokens_per_minute the account now has in use
    refused: Refusal | None = None
    retry_ms: int = 0


class _Uploaded(Struct):
    lost: bool = False


_ADMIT = script("admit", Admitted)
_UPLOAD = script("upload", _Uploaded)


def admit(store: Store, admission: Admission, payload: JobPayload, web: str, *, stream: bool) -> Admitted:
    """`web` names the process that the events go to."""
    before_pass_over(4 * payload.prompt_tokens)  # about the size of its text
    job, data = admission.job, job_data(payload)
    job.bytes = len(data) + (payload.work.audio.size if payload.work.audio else 0)
    if len(data) <= PIECE_BYTES:
        return store.call(_ADMIT, admission=admission, web=web, streams=stream, data=Blob(data))
    admitted = store.call(_ADMIT, admission=admission, web=web, streams=stream)
    if not admitted.wants_payload:
        return admitted
    for start in range(0, len(data), PIECE_BYTES):
        if store.call(_UPLOAD, job=job.id, piece=Blob(data[start : start + PIECE_BYTES])).lost:
            raise PiecesLost
        job.payload_pieces += 1
    admitted = store.call(_ADMIT, admission=admission, web=web, streams=stream)
    if admitted.wants_payload:
        raise PiecesLost
    return admitted


def raise_if_refused(admitted: Admitted, admission: Admission) -> None:
    if admitted.refused:
        raise _refusal(admission, admitted.refused, admitted.retry_ms / 1000)


def _refusal(admission: Admission, limit: Refusal, seconds: float) -> GatewayError:
    if limit == "revoked":
        return REVOKED.error()
    if limit == "backend":
        return NO_BACKEND.error()
    if limit == "max_queue":
        message = f"The queue is full (max_queue is {admission.max_queue}). Try again later."
        return GatewayError(429, "queue_full", message, retry_after=seconds)
    if limit == "max_queued_bytes":
        message = (
            f"This account's unfinished requests leave no room for one of {admission.job.bytes} bytes:"
            f" max_queued_bytes is {admission.max_queued_bytes}. Try again when some have ended."
        )
        return GatewayError(429, "rate_limit_exceeded", message, retry_after=seconds)
    if limit == "max_waiting":
        message = f"Too many of this account's requests are waiting: max_waiting is {admission.max_waiting}."
        return GatewayError(429, "rate_limit_exceeded", message, retry_after=seconds)
    job = admission.job
    limits = {
        "tokens_per_minute": job.per_minute,
        "tokens_per_day": job.per_day,
        "team_budget": job.team_budget,
    }
    names = {"team_budget": f"the budget of team {job.team!r} for a {job.team_period}"}
    # No wait helps a prompt that is larger than a whole limit, whichever limit refused it first.
    for name, most in limits.items():
        if 0 < most < admission.needed_tokens:
            label = names.get(name, name)
            message = f"Request too large: {label} is {most}, and the prompt has about {job.prompt} tokens."
            return GatewayError(429, "request_too_large", f"{message} Shorten it.", retry_after=seconds)
    message = (
        f"Rate limit reached: {names.get(limit, limit)} is {limits[limit]},"
        f" and this request needs {admission.needed_tokens}."
    )
    return GatewayError(429, "rate_limit_exceeded", message, retry_after=seconds)
