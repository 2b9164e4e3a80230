"""The web application."""

import functools
import os

from flask import Flask, Request
from gevent.monkey import is_module_patched
from werkzeug.routing import MapAdapter

from llm_server.admin import routes as admin
from llm_server.api import anthropic, batch, documents, lightllm, openai, probes, responses
from llm_server.api.envelope import Envelope
from llm_server.api.failures import handle_errors
from llm_server.api.openai.repeats import PATHS, Repeats
from llm_server.config import Config, load_config
from llm_server.errors import SetupError
from llm_server.pipeline import Pipeline

# What decides how a URL is matched. An offer of a WebSocket matches no route.
_PLACE = (
    "REQUEST_METHOD",
    "HTTP_UPGRADE",
    "HTTP_HOST",
    "SCRIPT_NAME",
    "PATH_INFO",
    "QUERY_STRING",
    "wsgi.url_scheme",
)


class _App(Flask):
    """Matching a URL takes a twentieth of a request's time, and nearly all go to the same few."""

    def __init__(self) -> None:
        super().__init__("llm_server", static_folder=None)
        self._adapters: dict[tuple[str | None, ...], MapAdapter | None] = {}

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        if request is None or request.environ["PATH_INFO"] not in PATHS:
            return super().create_url_adapter(request)
        place = tuple(map(request.environ.get, _PLACE))
        if place not in self._adapters:
            if len(self._adapters) > 100:
                self._adapters.clear()
            adapter = self._adapters[place] = super().create_url_adapter(request)
            adapter.match = functools.cache(adapter.match)  # type: ignore[union-attr,method-assign]
        return self._adapters[place]


def create_app(config: Config | str | os.PathLike[str] | None = None) -> Flask:
    """Make the app from a config file, by default the one that LLM_SERVER_CONFIG names.

    Call it in the process that will serve, after gevent's monkey-patching, as gunicorn's gevent worker does.
    """
    if not is_module_patched("socket"):
        raise SetupError(
            "create_app needs gevent: run `gunicorn -k gevent`, or call gevent.monkey.patch_all() first"
        )
    pipeline = Pipeline(config if isinstance(config, Config) else load_config(config))
    app = _App()
    app.extensions["llm_server"] = pipeline
    app.wsgi_app = Envelope(Repeats(app.wsgi_app, pipeline), pipeline)  # type: ignore[method-assign]
    handle_errors(app)
    for part in (probes, openai, responses, batch, documents, anthropic, lightllm, admin):
        app.register_blueprint(part.blueprint)
    return app
