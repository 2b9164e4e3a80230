"""OpenAI's Files and Batch APIs."""

from flask import Blueprint

from llm_server.api.batch import batch_routes, file_routes

blueprint = Blueprint("batch", __name__, url_prefix="/v1")
blueprint.register_blueprint(file_routes.blueprint)
blueprint.register_blueprint(batch_routes.blueprint)
