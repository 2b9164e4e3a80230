"""The status page and its JSON, for the endpoint's users. They name no account, address or backend."""

from flask import Blueprint, Response, abort

from llm_server.api.body import json_response
from llm_server.api.exchange import current
from llm_server.store.status import public_status

blueprint = Blueprint("public", __name__)


@blueprint.before_request
def _only_if_public() -> None:
    if not current().pipeline.config.server.public_status:
        abort(404)


@blueprint.get("/stats")
def stats() -> Response:
    pipeline = current().pipeline
    pipeline.presence.check()
    return json_response(public_status(pipeline.store, pipeline.config))
