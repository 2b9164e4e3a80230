"""What needs the operator's attention now, and where to act on it."""

from collections import Counter, defaultdict

from msgspec import Struct

from llm_server.config import ANONYMOUS
from llm_server.scheduler.activity import Activity, BackendView
from llm_server.scheduler.backends import COLD
from llm_server.scheduler.status import Status
from llm_server.store.connection import Store
from llm_server.store.memory import has_memory
from llm_server.usage.ledger import LedgerEntry
from llm_server.usage.recent import failures_of_accounts
from llm_server.usage.stats import Stats
from llm_server.usage.tally import CLIENT_LEFT, counted_as

LONG_WAIT_SECONDS = 15
LONG_QUEUE = 50  # waiting requests, which are a problem before any has waited long
REFUSALS, REFUSAL_MINUTES = 10, 5  # so many of an account's requests, in so long
MOST_NAMED = 5  # of the accounts that are being refused


class Link(Struct, frozen=True):
    """An admin page on which the operator can act, and the filters with which to open it."""

    page: str
    filters: dict[str, str] = {}


class Problem(Struct, frozen=True):
    text: str
    links: list[Link]


def problems(
    store: Store, status: Status, backends: list[BackendView], lately: Stats, activity: Activity
) -> list[Problem]:
    """`lately` covers the last minute. `activity` lists at least LONG_QUEUE of the waiting jobs."""
    found, see_backends = [], [Link("backends")]
    if not has_memory(store):
        text = "Redis is out of memory, so new requests are refused. Clear a cache or raise its maxmemory."
        found += [Problem(text, [Link("caches")])]
    if not status.workers:
        return [*found, Problem("No worker is running.", see_backends)]
    failures = failures_of_accounts(store, REFUSAL_MINUTES * 60)
    found += [
        Problem(f"No backend is serving {each.id}.", [Link("models")])
        for each in status.models
        if not each.ready
    ]
    found += [Problem(_backend(each), see_backends) for each in backends if each.state not in ("up", *COLD)]
    return found + _failed(lately, failures) + _long_wait(activity) + _refused(failures)


def _backend(backend: BackendView) -> str:
    if not backend.cause:
        return f"{backend.url} is {backend.state}."
    state = f"{backend.state} and down" if backend.drained else backend.state
    # The end of an engine's log may follow, which is for the Backends page.
    cause = backend.cause.splitlines()[0].partition(" The end of ")[0].removeprefix(f"{backend.url} ")
    return _sentence(f"{backend.url} is {state}: {cause}")


def _failed(lately: Stats, failures: list[LedgerEntry]) -> list[Problem]:
    if not lately.failed:
        return []
    text = f"{lately.failed} of {lately.requests} requests failed in the last minute."
    if latest := next((entry for entry in failures if entry.status >= 500), None):
        text += _sentence(f" The latest: {latest.reason or latest.message or latest.code}")
    return [
        Problem(text, [Link("requests", {"errors": "true", "search": str(latest.status) if latest else ""})])
    ]


def _long_wait(activity: Activity) -> list[Problem]:
    # Batch jobs are meant to wait, and paused ones have had a slot.
    waiting = [job for job in activity.waiting if not (job.batch or job.paused)]
    longest = max(waiting, key=lambda job: job.waited_seconds, default=None)
    if not longest or (longest.waited_seconds < LONG_WAIT_SECONDS and len(waiting) < LONG_QUEUE):
        return []
    text = (
        f"The queue has {activity.waiting_count} waiting. "
        f"{longest.account} has waited {longest.waited_seconds:.0f} s for {longest.model}."
    )
    if heaviest := max(activity.accounts, key=lambda load: load.waiting + load.running, default=None):
        text += f" {heaviest.account} has the most: {heaviest.waiting} waiting, {heaviest.running} running."
    return [Problem(text, [Link("queue")])]


def _refused(failures: list[LedgerEntry]) -> list[Problem]:
    by_account = defaultdict(list)
    for entry in failures:
        if entry.counted and entry.status < 500 and entry.status != CLIENT_LEFT:
            by_account[entry.account].append(entry)
    found = []
    for entries in sorted(by_account.values(), key=len, reverse=True)[:MOST_NAMED]:
        if len(entries) >= REFUSALS:
            code = Counter(entry.code for entry in entries).most_common(1)[0][0]
            usual = next(entry for entry in entries if entry.code == code)
            count = f"at least {len(entries)} requests in the last {REFUSAL_MINUTES} minutes"
            account = counted_as(usual.account)
            links = [Link("requests", {"errors": "true", "search": account})]
            links += [Link("keys", {"search": account})] if account != ANONYMOUS else []
            found.append(
                Problem(_sentence(f"{account} is being refused, {count}: {usual.message or code}"), links)
            )
    return found


def _sentence(text: str) -> str:
    return text if text.endswith(".") else f"{text}."
