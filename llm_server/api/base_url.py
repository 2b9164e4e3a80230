"""Serves the route that a client meant when its base URL has one of the usual slips."""

import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import Map, Rule

_MODEL_ROUTES = "chat/completions|completions|embeddings|rerank|responses|messages|generate_stream|generate"
# Any number of /v1, perhaps with a whole route, if the client has added a route of its own after that.
_BASE = re.compile(
    rf"(/v1(?=/))*(/({_MODEL_ROUTES})(/v1)*(?=/({_MODEL_ROUTES}|models)(/|$)))?",
)


class BaseUrlMiddleware:
    """Rewrites the path, since many clients do not repeat a POST after a redirect.

    It leads only to `rules`, the routes of the API. So a proxy that passes /v1 alone still hides /admin.
    """

    def __init__(self, app: WSGIApplication, rules: Iterable[Rule]) -> None:
        self._app = app
        routes = Map([rule.empty() for rule in rules])
        self._exact = {rule.rule for rule in routes.iter_rules() if not rule.arguments}
        self._routes = routes.bind("")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] not in self._exact:
            environ["PATH_INFO"] = self._meant(environ["PATH_INFO"])
        return self._app(environ, start_response)

    def _meant(self, path: str) -> str:
        tidy = "/" + "/".join(filter(None, path.split("/")))
        route = _BASE.sub("", tidy, count=1)
        return next(filter(self._exists, (f"/v1{route}", route)), path)

    def _exists(self, path: str) -> bool:
        try:
            self._routes.match(path)
        except NotFound:
            return False
        except MethodNotAllowed:
            pass
        return True
