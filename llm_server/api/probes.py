"""Routes for load balancers and orchestrators. They need no key."""

from flask import Blueprint, Response

from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.errors import GatewayError
from llm_server.scheduler.failures import NO_BACKEND
from llm_server.scheduler.status import public_status
from llm_server.store.memory import check_memory

blueprint = Blueprint("probes", __name__)


@blueprint.get("/healthz")
def healthz() -> Response:
    return json_response({"status": "ok"})


@blueprint.get("/readyz")
def readyz() -> Response:
    _check_ready()
    return json_response({"status": "ready"})


@blueprint.get("/health")
def health() -> Response:
    """As on llama-server and vLLM, whose clients ask this to learn whether a request would be served."""
    _check_ready()
    return json_response({"status": "ok"})


def _check_ready() -> None:
    pipeline = current().pipeline
    pipeline.heartbeat.check()
    status = public_status(pipeline.store, pipeline.config)
    if status.ready:
        return
    check_memory(pipeline.store)
    if not status.workers:
        raise GatewayError(503, "no_worker", "No worker is running.", retry_after=2)
    raise NO_BACKEND.error()
