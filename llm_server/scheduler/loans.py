"""Borrowing an idle slot for work that is no job."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from llm_server.scheduler.scripts import script
from llm_server.store.connection import Store


class _Loan(Struct):
    slot: int | None = None


_LEND = script("lend_slot", _Loan)


@contextmanager
def borrow_idle_slot(store: Store, backend: str, seconds: float) -> Iterator[int | None]:
    """A slot that no job gets meanwhile, if one is idle. What it holds counts as lost."""
    slot = store.call(_LEND, backend=backend, borrow_ms=round(seconds * 1000)).slot
    try:
        yield slot
    finally:
        if slot is not None:
            store.call(_LEND, backend=backend, returned=slot)


def reclaim_slots(store: Store, backend: str) -> None:
    """Put back the slots that a worker had borrowed when it died."""
    store.call(_LEND, backend=backend)
