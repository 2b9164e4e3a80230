"""What surrounds every request: its id, CORS, the headers on limits and waiting, and its log line."""

from collections.abc import Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from llm_server.api.context import ENVIRON_KEY, RequestContext
from llm_server.api.headers import EXPOSED, Headers, limit_and_wait_headers
from llm_server.pipeline.core import Pipeline


class RequestMiddleware:
    """WSGI middleware, because only here is it known when the last byte of a stream has gone."""

    def __init__(self, app: WSGIApplication, pipeline: Pipeline) -> None:
        self._app = app
        self._pipeline = pipeline

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        pipeline = self._pipeline
        ctx = environ[ENVIRON_KEY] = RequestContext(pipeline, environ)
        if client := environ.get("gunicorn.socket"):
            client.settimeout(pipeline.config.limits.client_timeout_seconds)
        # For redirects and the admin's cookie. The header needs no trust, as it can only ask for more TLS.
        if environ.get("HTTP_X_FORWARDED_PROTO") == "https":
            environ["wsgi.url_scheme"] = "https"
        cors = self._cors(environ) if "HTTP_ORIGIN" in environ else []

        def start(status: str, headers: Headers, exc_info: Any = None) -> Any:
            ctx.status = int(status[:3])
            headers += [("x-request-id", ctx.id), *cors]
            if ctx.caller:
                headers += limit_and_wait_headers(ctx.caller, ctx.reply, pipeline.heartbeat.wait_ms)
            return start_response(status, headers, exc_info)

        try:
            return _Body(self._app(environ, start), ctx)
        except BaseException:
            ctx.close()
            raise

    def _cors(self, environ: WSGIEnvironment) -> Headers:
        # The admin and account pages go by a cookie, so no other site may read them.
        if environ["PATH_INFO"].startswith(("/admin", "/account", "/metrics")):
            return []
        origins, origin = self._pipeline.config.server.cors_origins, environ["HTTP_ORIGIN"]
        headers = [("vary", "origin")]
        if "*" in origins or origin in origins:
            headers += [
                ("access-control-allow-origin", "*" if "*" in origins else origin),
                ("access-control-expose-headers", EXPOSED),
            ]
            if environ["REQUEST_METHOD"] == "OPTIONS":
                headers += [
                    ("access-control-allow-methods", "GET, POST, DELETE"),
                    ("access-control-allow-headers", environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "*")),
                    ("access-control-max-age", "7200"),
                ]
        return headers


class _Body:
    def __init__(self, body: Iterable[bytes], ctx: RequestContext) -> None:
        self._body = body
        self._ctx = ctx

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._body)

    def close(self) -> None:
        try:
            if close := getattr(self._body, "close", None):
                close()
        finally:
            self._ctx.close()
