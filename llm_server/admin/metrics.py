"""/metrics. All of it is read from Redis, so any web process gives the same answer."""

from flask import Response

from llm_server.admin.access import guarded
from llm_server.admin.bookkeeping import catch_up
from llm_server.api.context import current

blueprint = guarded("metrics", "")


@blueprint.get("/metrics")
def metrics() -> Response:
    # Most servers are never scraped, so they do not load prometheus_client.
    from llm_server.admin.prometheus import CONTENT_TYPE, exposition

    pipeline = current().pipeline
    catch_up(pipeline)
    return Response(exposition(pipeline.store, pipeline.config), content_type=CONTENT_TYPE)
