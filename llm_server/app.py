"""The web application."""

import os

from flask import Flask
from gevent.monkey import is_module_patched

from llm_server.admin import routes as admin
from llm_server.api import anthropic, batch, documents, lightllm, openai, probes, responses
from llm_server.api.envelope import Envelope
from llm_server.api.failures import handle_errors
from llm_server.api.repeats import Repeats
from llm_server.config import Config, load_config
from llm_server.errors import SetupError
from llm_server.pipeline import Pipeline


def create_app(config: Config | str | os.PathLike[str] | None = None) -> Flask:
    """Make the app from a config file, by default the one that LLM_SERVER_CONFIG names.

    Call it in the process that will serve, after gevent's monkey-patching, as gunicorn's gevent worker does.
    """
    if not is_module_patched("socket"):
        raise SetupError(
            "create_app needs gevent: run `gunicorn -k gevent`, or call gevent.monkey.patch_all() first"
        )
    pipeline = Pipeline(config if isinstance(config, Config) else load_config(config))
    app = Flask("llm_server", static_folder=None)
    app.extensions["llm_server"] = pipeline
    app.wsgi_app = Envelope(Repeats(app.wsgi_app, pipeline), pipeline)  # type: ignore[method-assign]
    handle_errors(app)
    for part in (probes, openai, responses, batch, documents, anthropic, lightllm, admin):
        app.register_blueprint(part.blueprint)
    return app
