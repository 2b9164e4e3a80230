"""The status page, the admin pages, their JSON and the metrics, as one blueprint."""

from flask import Blueprint
from flask.blueprints import BlueprintSetupState

from llm_server.admin import public
from llm_server.admin.bookkeeping import keep_books

blueprint = Blueprint("admin", __name__)
blueprint.register_blueprint(public.blueprint)


@blueprint.record_once
def _start(state: BlueprintSetupState) -> None:
    pipeline = state.app.extensions["llm_server"]
    pipeline.background.spawn(keep_books, pipeline)
