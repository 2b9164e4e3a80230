"""How a request in the queue fails, is cancelled or expires."""

import msgspec
from msgspec import Struct

from llm_server.errors import GatewayError
from llm_server.store.connection import Store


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


REVOKED = Failure(401, "invalid_api_key", "The API key has been revoked.")


def no_backend() -> GatewayError:
    message = "No engine for this model is up: it is loading or down, or no worker is running."
    return GatewayError(503, "no_backend", message, retry_after=2)


def cancel_job(store: Store, job: str) -> int:
    """End every request that waits on a job. Returns how many did."""
    failure = Failure(410, "request_cancelled", "The operator cancelled this request.")
    return int(store.run("cancel", msgspec.json.encode(failure), "", "", job))


def cancel_account(store: Store, account: str, key: str = "") -> None:
    """End the requests of an account, or of one of its keys, a page at a time."""
    jobs = store.run("jobs_of", account)
    for start in range(0, len(jobs), 200):
        store.run("cancel", msgspec.json.encode(REVOKED), account, key, *jobs[start : start + 200])


def sweep(store: Store) -> None:
    """Take back expired leases, and end what has waited too long."""
    while store.run("sweep"):
        pass
