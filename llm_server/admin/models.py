"""The models and their devices: looking at them, loading, pinning and unloading."""

from flask import Response

from llm_server.admin.access import guarded, record
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.scheduler.devices import Action
from llm_server.scheduler.models import models_view, operate

blueprint = guarded("models")


@blueprint.get("/models")
def models() -> Response:
    pipeline = current().pipeline
    return json_response(models_view(pipeline.store, pipeline.config))


@blueprint.post("/models/<path:name>/<any(load, pin, unpin, unload):action>")
def act(name: str, action: Action) -> Response:
    pipeline = current().pipeline
    operate(pipeline.store, pipeline.config, name, action)
    record(f"{action}_model", name)
    return json_response({"name": name, "action": action})
