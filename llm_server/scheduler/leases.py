"""A worker's side of the queue: taking a job and its slot, passing on events, giving the slot back."""

from collections import defaultdict
from collections.abc import Iterable
from types import NoneType
from typing import Literal

import msgspec
from msgspec import Struct, structs

from llm_server.generation import Prefix
from llm_server.scheduler.failures import Failure
from llm_server.scheduler.job import Offer
from llm_server.scheduler.journal import Progress, read_progress
from llm_server.scheduler.messages import bundle
from llm_server.scheduler.scripts import MOST_MESSAGE_BYTES, script
from llm_server.store.connection import Store
from llm_server.store.multiplexer import Argument
from llm_server.store.pieces import read_pieces
from llm_server.store.scripts import Blob


class SlotCache(Struct, frozen=True):
    """What a slot's last job left in the engine's cache."""

    scope: str = ""  # empty: unknown, so nobody may reuse it
    tokens: int = 0
    digests: tuple[str, ...] = ()

    @classmethod
    def of(cls, scope: str, prefixes: tuple[Prefix, ...]) -> "SlotCache":
        return cls(scope, prefixes[-1].tokens if prefixes else 0, tuple([each.digest for each in prefixes]))

    @classmethod
    def parse(cls, text: str) -> "SlotCache":
        if not text:
            return cls()
        scope, tokens, *digests = text.split()
        return cls(scope, int(tokens), tuple(digests))

    def __str__(self) -> str:
        return " ".join((self.scope, str(self.tokens), *self.digests)) if self.scope else ""


class Caution(Struct, frozen=True):
    """How warily to watch a job, by its backend's record. lua/lib/caution.lua decides."""

    stall_ms: float  # an engine that is silent for so long has stalled,
    read_ms: float  # with so much more for each prompt token that it has to read
    # A job can move to another backend only until its client has seen a token. So on a backend that may well
    # fail, the first few tokens are held back, for at most this long.
    hold_back_ms: float = 0


class Assignment(Struct, frozen=True):
    """Which of a job's choices an attempt is for, and what earlier attempts took. Job has these fields."""

    choices_start: int = 0
    choices_end: int | None = None
    is_part: bool = False  # other slots have the other choices, so this attempt does not end the reply
    ran_ms: int = 0
    resume_ms: int = 0
    paused_prefix: Prefix | None = None


class Lease(Struct, frozen=True):
    job: str
    fencing_token: str  # names this attempt, so that a worker that lost the lease can change nothing
    slot: int
    slot_cache: SlotCache
    caution: Caution
    assignment: Assignment


class Claim(Struct, frozen=True):
    lease: Lease
    data: bytes  # RQ's
    root: str  # the job that has the payload
    # If there are pieces of either, `complete_claim` has yet to fetch them.
    payload_pieces: int
    journal_pieces: int
    progress: Progress | None = None


class Address(Struct, frozen=True):
    """Where a job's only reader gets its events."""

    web: str
    request: str


class Outcome(Struct, omit_defaults=True):
    """How an attempt to run a job ended. The first three fields are the job's usage so far, in tokens."""

    prompt: int
    completion: int
    cached: int
    slot_cache: str  # a SlotCache
    first: int | None = None  # milliseconds to the first token
    reuse: str = ""  # where its cached tokens came from, if they were restored
    longest_silence: int | None = None  # of its engine, in milliseconds, if that was over a second
    failure: Failure | None = None
    # With a fault the job may move: its backend is down, is up and failed it, or cannot continue its reply;
    # or its worker stopped it.
    fault: Literal["down", "backend", "unfit", "worker"] | None = None
    detail: str | None = None  # for the operator
    cannot_continue: bool = False  # its journal is of no use, so it can only start again
    paused: bool = False  # it has given its slot up, as it was asked to
    choices_left: int | None = None
    paused_prefix: Prefix | None = None  # names its prompt with the reply so far
    resume_ms: int | None = None  # what going on after the last pause, and preparing for the next, took


class Report(Struct, frozen=True, omit_defaults=True):
    """How far a long job has come. The first three fields are its usage so far."""

    prompt: int
    completion: int
    cached: int
    offer: Offer | None = None


class Renewal(Struct, frozen=True, omit_defaults=True):
    job: str
    fencing_token: str
    report: Report | None = None  # without one, the last still holds


class Orders(Struct):
    """The fencing tokens of a worker's jobs that are to end early."""

    stop: list[str] = msgspec.field(default_factory=list)  # nobody waits, or the lease was lost
    pause: list[str] = msgspec.field(default_factory=list)


class Ending(Struct, frozen=True, omit_defaults=True):
    job: str
    fencing_token: str
    outcome: Outcome
    unsent: Blob | None = None  # for a job that ended well: the events not yet sent
    unlogged: Blob | None = None  # and those not in its event log


class WorkerRecord(Struct, frozen=True):
    name: str
    host: str
    pid: int
    started: int  # Unix time
    running: int
    draining: bool


class _Claimed(Struct):
    job: str
    fencing_token: str
    slot: int
    slot_cache: str
    caution: Caution
    data: Blob
    assignment: Assignment
    root: str
    journal_pieces: int
    payload_pieces: int = 0


class _Claims(Struct):
    claims: tuple[_Claimed, ...] = ()


class _Stall(Struct):
    move: bool


_APPEND = script("append", NoneType)
_CLAIM = script("claim", _Claims)
_EMIT = script("emit", NoneType)
_FINISH = script("finish", NoneType)
_REPORT_STALL = script("report_stall", _Stall)
_RENEW = script("renew", Orders)


def take(store: Store, backend: str, attempt: str, most: int, seconds: int) -> list[Claim]:
    """Wait for jobs on a backend's RQ queue, and claim them. `attempt` is a name that is never used again."""
    # Waiting on a second list lets the wait and the claim share a round trip. BLMOVE would too, but a Redis
    # that is out of memory refuses it.
    wait = ("BLPOP", store.names.wakeups + backend, seconds)
    claims = []
    for each in store.call(_CLAIM, after=wait, backend=backend, most=most, attempt=attempt).claims:
        slot_cache = SlotCache.parse(each.slot_cache)
        lease = Lease(each.job, each.fencing_token, each.slot, slot_cache, each.caution, each.assignment)
        claims.append(Claim(lease, each.data, each.root, each.payload_pieces, each.journal_pieces))
    return claims


def complete_claim(store: Store, claim: Claim) -> Claim | None:
    """Fetch a large payload, and the progress of a job that has begun. None if the lease has been lost."""
    if claim.payload_pieces:
        pieces = read_pieces(store, store.names.payload + claim.root, claim.payload_pieces)
        claim = structs.replace(claim, data=b"".join(pieces))
    if not claim.journal_pieces:
        return claim
    progress = read_progress(store, claim.lease.fencing_token, claim.journal_pieces)
    return structs.replace(claim, progress=progress) if progress else None


def emit(
    store: Store, batches: Iterable[tuple[Lease, Address | None, bytes, bytes]]
) -> tuple[list[str], dict[str, Address]]:
    """Pass on events, each batch with the journal piece that it came from.

    Returns the fencing tokens of the jobs to stop, and the addresses that are now known, by token.
    Events with an address cost Redis next to nothing, but only `renew` then says when to stop.
    """
    entries: dict[str, list[tuple[str, bytes]]] = defaultdict(list)  # both by web process
    journals: dict[str, list[Argument]] = defaultdict(list)
    others: list[Argument] = []
    room = MOST_MESSAGE_BYTES // 2  # the other half is for the entries' punctuation
    for lease, address, events, piece in batches:
        if address and (size := len(address.request) + len(events)) < room:
            room -= size
            entries[address.web].append((address.request, events))
            journals[address.web] += (store.names.journal + lease.fencing_token, piece)
        else:
            others += (lease.job, lease.fencing_token, events, piece)
    bundles: list[Argument] = []
    for web, its_entries in entries.items():
        bundles += (web, bundle(its_entries), len(its_entries), *journals[web])
    stop, found = store.call_raw(_EMIT, len(entries), *bundles, *others)
    addresses = {token.decode(): Address(web.decode(), request.decode()) for token, web, request in found}
    return [token.decode() for token in stop], addresses


def append(store: Store, lease: Lease, events: bytes | None, journal_piece: bytes) -> None:
    """Add the events since the last piece to the event log. Emit any that are for streams first."""
    store.call(
        _APPEND,
        job=lease.job,
        fencing_token=lease.fencing_token,
        events=Blob(events) if events else None,
        journal_piece=Blob(journal_piece),
    )


def finish(store: Store, endings: Iterable[Ending]) -> None:
    store.call(_FINISH, endings=list(endings))


def report_stall(store: Store, lease: Lease, detail: str, *, continues: bool = False) -> bool:
    """Returns whether to stop the job, so that it moves to another backend."""
    return store.call(
        _REPORT_STALL, job=lease.job, fencing_token=lease.fencing_token, detail=detail, continues=continues
    ).move


def renew(store: Store, worker: WorkerRecord, renewals: list[Renewal]) -> Orders:
    return store.call(_RENEW, worker=worker.name, record=Blob(msgspec.json.encode(worker)), leases=renewals)


def resign(store: Store, worker: str) -> None:
    store.call(_RENEW, worker=worker, leases=[])
