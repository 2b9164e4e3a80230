"""Errors on their way through Redis, and the texts of those with which the scheduler ends a request."""

from msgspec import Struct, structs

from llm_server.errors import GatewayError


class Failure(Struct, frozen=True, omit_defaults=True):
    """A GatewayError as data."""

    status: int
    code: str
    message: str
    param: str | None = None
    retry_after: float | None = None
    detail: str = ""
    redacted: str = ""
    backend: str = ""

    @classmethod
    def of(cls, error: GatewayError) -> "Failure":
        return cls(*[getattr(error, name) for name in cls.__struct_fields__])

    def error(self) -> GatewayError:
        return GatewayError(**structs.asdict(self))


CANCELLED = Failure(410, "request_cancelled", "The operator cancelled this request.")
CLIENT_LEFT = Failure(499, "client_left", "The client closed its connection.")
EVICTED = Failure(
    429, "queue_full", "The queue is full (max_queue), and this account had the most requests in it."
)
JOB_LOST = Failure(503, "job_lost", "The server's Redis lost this request. Try again.", retry_after=1)
# Ends a job that only waited for a load (pipeline/cold.py). No client sees it.
MODEL_LOADED = Failure(503, "model_loaded", "The model has just been loaded. Try again.", retry_after=1)
NO_BACKEND = Failure(
    503,
    "no_backend",
    "No engine for this model is up: it is loading or down, or no worker is running.",
    retry_after=2,
)
NO_ROOM = "Pinned models leave no room for it."
NOT_LOADED = Failure(503, NO_BACKEND.code, "The model could not be loaded. %s", retry_after=5)
QUEUE_TIMEOUT = Failure(
    503, "queue_timeout", "No slot came free in %g s (max_wait_seconds). Try again.", retry_after=1
)
REVOKED = Failure(401, "invalid_api_key", "The API key has been revoked.")
STILL_LOADING = Failure(
    503,
    "queue_timeout",
    "The model was still loading after %g s (max_wait_seconds). Try again.",
    retry_after=1,
)
SHUTTING_DOWN = Failure(503, "shutting_down", "The server is stopping. Try again.", retry_after=1)
WEB_LOST = Failure(503, "web_lost", "The web process lost touch with Redis. Try again.", retry_after=1)
WORKER_LOST = Failure(
    503, "worker_lost", "The worker stopped before the reply was whole. Try again.", retry_after=1
)
