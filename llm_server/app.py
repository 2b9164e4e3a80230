"""The web application."""

import os

from flask import Flask
from gevent.monkey import is_module_patched

from llm_server.admin import routes as admin
from llm_server.api import (
    anthropic,
    batch,
    documents,
    infill,
    lightllm,
    ollama,
    openai,
    probes,
    rerank,
    responses,
    tokenizing,
    transcription,
)
from llm_server.api.base_url import BaseUrlMiddleware
from llm_server.api.failures import handle_errors
from llm_server.api.middleware import RequestMiddleware
from llm_server.config import Config, load_config
from llm_server.errors import SetupError
from llm_server.pipeline.core import Pipeline


def create_app(config: Config | str | os.PathLike[str] | None = None) -> Flask:
    """Make the app from a config file, by default the one that LLM_SERVER_CONFIG names.

    Call it in the process that will serve, after gevent's monkey-patching, as gunicorn's gevent worker does.
    For example, run `gunicorn -k gevent wsgi:app` with this in wsgi.py:

        from llm_server.app import create_app

        app = create_app("llm-server.toml")
    """
    if not is_module_patched("socket"):
        raise SetupError(
            "create_app needs gevent: run `gunicorn -k gevent`, or call gevent.monkey.patch_all() first"
        )
    pipeline = Pipeline(config if isinstance(config, Config) else load_config(config))
    app = Flask("llm_server", static_folder=None)
    app.extensions["llm_server"] = pipeline
    handle_errors(app)
    for part in (
        probes,
        openai,
        responses,
        batch,
        documents,
        anthropic,
        lightllm,
        ollama,
        infill,
        tokenizing,
        rerank,
        transcription,
    ):
        app.register_blueprint(part.blueprint)
    api_rules = list(app.url_map.iter_rules())
    app.register_blueprint(admin.blueprint)
    app.wsgi_app = BaseUrlMiddleware(RequestMiddleware(app.wsgi_app, pipeline), api_rules)  # type: ignore[method-assign]
    return app
