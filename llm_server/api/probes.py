"""Routes for load balancers and orchestrators. They need no key."""

from flask import Blueprint, Response

from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.errors import GatewayError
from llm_server.store.queue import no_backend
from llm_server.store.status import check_room, public_status

blueprint = Blueprint("probes", __name__)


@blueprint.get("/healthz")
def healthz() -> Response:
    return json_response({"status": "ok"})


@blueprint.get("/readyz")
def readyz() -> Response:
    pipeline = current().pipeline
    pipeline.presence.check()
    status = public_status(pipeline.store, pipeline.config)
    if status.ready:
        return json_response({"status": "ready"})
    check_room(pipeline.store)
    if not status.workers:
        raise GatewayError(503, "no_worker", "No worker is running.", retry_after=2)
    raise no_backend()
