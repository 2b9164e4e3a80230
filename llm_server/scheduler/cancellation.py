"""Ending requests before their reply is whole: their client left, the operator said so, or time ran out."""

from collections.abc import Sequence
from types import NoneType

from msgspec import Struct

from llm_server.scheduler.failures import CANCELLED, REVOKED, Failure
from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store

PAGE = 200  # jobs or requests in one step, so that other clients of Redis get their turn


class _Cancelled(Struct):
    ended: int


class _Jobs(Struct):
    jobs: tuple[str, ...] = ()


class _Swept(Struct):
    more: bool


_ACCOUNT_JOBS = script("account_jobs", _Jobs)
_CANCEL = script("cancel", _Cancelled)
_LEAVE = script("leave", NoneType)
_SWEEP = script("sweep", _Swept)


def leave(store: Store, web: str, requests: Sequence[str]) -> None:
    """The clients of these requests have gone."""
    store.call(_LEAVE, web=web, requests=requests)


def cancel_job(store: Store, job: str) -> int:
    """End every request that waits on a job. Returns how many did."""
    return store.call(_CANCEL, jobs=[job], failure=CANCELLED).ended


def cancel_account(
    store: Store, account: str | None, key: str | None = None, failure: Failure = REVOKED
) -> int:
    """End the requests of an account, or of one of its keys. With no account, that key's in every account.

    Returns how many ended.
    """
    jobs = store.call(_ACCOUNT_JOBS, account=account).jobs
    pages = (jobs[start : start + PAGE] for start in range(0, len(jobs), PAGE))
    return sum(
        store.call(_CANCEL, jobs=page, failure=failure, account=account, key=key).ended for page in pages
    )


def sweep(store: Store) -> None:
    """Take back expired leases, and end what has waited too long."""
    while store.call(_SWEEP).more:
        pass
