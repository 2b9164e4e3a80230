"""A worker's side of the queue: taking a job and its slot, passing on events, giving the slot back."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from llm_server.generation import Prefix
from llm_server.store.connection import Store
from llm_server.store.queue import Failure
from llm_server.store.wire import Argument

_MOST_ADDRESSED_BYTES = 16384  # more may need a parcel (lua/_mail.lua)


class Hold(Struct, frozen=True):
    """What a slot's last job left in the engine's cache."""

    scope: str = ""  # empty: unknown, so nobody may reuse it
    tokens: int = 0
    digests: tuple[str, ...] = ()

    @classmethod
    def of(cls, scope: str, prefixes: tuple[Prefix, ...]) -> "Hold":
        return cls(scope, prefixes[-1].tokens if prefixes else 0, tuple([each.digest for each in prefixes]))

    @classmethod
    def parse(cls, text: str) -> "Hold":
        if not text:
            return cls()
        scope, tokens, *digests = text.split()
        return cls(scope, int(tokens), tuple(digests))

    def __str__(self) -> str:
        return " ".join((self.scope, str(self.tokens), *self.digests)) if self.scope else ""


class Lease(Struct, frozen=True):
    job: str
    holder: str  # names this attempt, so that a worker that lost the lease can change nothing
    slot: int
    hold: Hold


class Claim(Struct, frozen=True):
    lease: Lease
    data: bytes  # RQ's


class Address(Struct, frozen=True):
    """Where a job's only reader gets its events."""

    web: bytes
    request: bytes


class Outcome(Struct, omit_defaults=True):
    prompt: int
    completion: int
    cached: int
    hold: str
    first: int | None = None  # milliseconds to the first token
    reuse: str = ""
    failure: Failure | None = None
    # With a fault the job may move: its backend is down, or is up and failed it, or its worker stopped it.
    fault: Literal["down", "backend", "worker"] | None = None
    detail: str | None = None  # for the operator


class Ending(Struct, frozen=True):
    lease: Lease
    outcome: Outcome
    rest: bytes = b""  # the events not yet sent
    whole: bytes = b""  # all of them


class WorkerRecord(Struct, frozen=True):
    name: str
    host: str
    pid: int
    started: int  # Unix time
    running: int
    draining: bool


def take(store: Store, backend: str, attempt: str, most: int, seconds: int) -> list[Claim]:
    """Wait for jobs on a backend's RQ queue, and claim them. `attempt` is a name that is never used again."""
    # The bell lets the wait and the claim share a round trip. BLMOVE would too, but a full Redis refuses it.
    rows = store.run("claim", backend, most, attempt, after=("BLPOP", store.names.bell + backend, seconds))
    return [
        Claim(Lease(job.decode(), f"{attempt}{number}", slot, Hold.parse(hold.decode())), data)
        for number, (job, data, slot, hold) in enumerate(rows, 1)
    ]


def emit(
    store: Store, batches: Iterable[tuple[Lease, Address | None, bytes]]
) -> tuple[list[str], dict[str, Address]]:
    """Pass on events. Returns the holders that should stop, and the addresses that have become known.

    Events with an address cost Redis next to nothing, but only `renew` then says when to stop.
    """
    lines: dict[bytes, list[bytes]] = {}
    others: list[Argument] = []
    for lease, address, events in batches:
        if address and len(events) <= _MOST_ADDRESSED_BYTES:
            lines.setdefault(address.web, []).append(b"%b e%b" % (address.request, events))
        else:
            others += (lease.job, lease.holder, events)
    ready = [arg for web, its_lines in lines.items() for arg in (web, b"\n".join(its_lines))]
    stop, found = store.run("emit", len(lines), *ready, *others)
    return [holder.decode() for holder in stop], {holder.decode(): Address(*to) for holder, *to in found}


def finish(store: Store, endings: Iterable[Ending]) -> None:
    args: list[Argument] = []
    for each in endings:
        args += (each.lease.job, each.lease.holder, msgspec.json.encode(each.outcome), each.rest, each.whole)
    store.run("finish", *args)


def renew(store: Store, worker: WorkerRecord, leases: Iterable[Lease]) -> list[str]:
    """Returns the holders that should stop."""
    args = [arg for lease in leases for arg in (lease.job, lease.holder)]
    return [holder.decode() for holder in store.run("renew", worker.name, msgspec.json.encode(worker), *args)]


def resign(store: Store, worker: str) -> None:
    store.run("renew", worker, "")
