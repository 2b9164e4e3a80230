"""Every error, whatever raised it, in the shape of the dialect whose route was asked for."""

import logging
import math
from collections.abc import Callable

from flask import Blueprint, Flask, Response, current_app, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.errors import GatewayError, kind_and_place
from llm_server.store.connection import StoreError, unavailable

log = logging.getLogger(__name__)

Shape = Callable[[GatewayError], object]
_SHAPES = "llm_server.error_shapes"
_BASE_URL_HINT = (
    " The base URL is this server's address with /v1 for OpenAI's clients, which call routes such as"
    " /v1/chat/completions, and the address alone for Anthropic's, Ollama's and LightLLM's."
)


def openai_shape(error: GatewayError) -> dict[str, object]:
    return {"error": {"message": error.message, "type": error.type, "param": error.param, "code": error.code}}


def use_error_shape(blueprint: Blueprint, path_prefix: str, shape: Shape) -> None:
    """Give another shape than OpenAI's to the errors under a path, 404 and 405 included."""
    blueprint.record_once(lambda state: state.app.extensions[_SHAPES].update({path_prefix: shape}))


def handle_errors(app: Flask) -> None:
    app.extensions[_SHAPES] = {}
    app.register_error_handler(Exception, _respond)


def as_gateway_error(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error.without_frames()
    if isinstance(error, StoreError):
        return unavailable(error)
    log.error("%s", kind_and_place(error))
    message = "The server failed. Its log has more."
    return GatewayError(500, "internal_error", message, detail=f"unexpected {type(error).__name__}")


def _respond(raised: Exception) -> Response:
    error = _from_http(raised) if isinstance(raised, HTTPException) else as_gateway_error(raised)
    current().error = error
    shapes: dict[str, Shape] = current_app.extensions[_SHAPES]
    shape = next((shape for prefix, shape in shapes.items() if request.path.startswith(prefix)), openai_shape)
    response = json_response(shape(error), error.status)
    if error.retry_after is not None:
        response.headers["retry-after"] = str(max(1, math.ceil(error.retry_after)))
        response.headers["retry-after-ms"] = str(max(1, math.ceil(error.retry_after * 1000)))
    if error.code == "request_too_large":
        response.headers["x-should-retry"] = "false"
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if isinstance(raised, MethodNotAllowed):
        response.headers["allow"] = ", ".join(sorted(raised.valid_methods or ()))
    return response


def _from_http(error: HTTPException) -> GatewayError:
    message = error.description or error.name
    if isinstance(error, NotFound | MethodNotAllowed):
        message = f"There is no route for {request.method[:20]} {request.path[:200]}."
        if isinstance(error, MethodNotAllowed) and request.path != "/":
            methods = sorted(set(error.valid_methods or ()) - {"HEAD", "OPTIONS"})
            message += f" That path takes {' or '.join(methods)}."
        elif not request.path.startswith("/admin"):
            message += _BASE_URL_HINT
    return GatewayError(error.code or 500, error.name.lower().replace(" ", "_"), message)
