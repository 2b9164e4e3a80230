"""A request that was a cache hit, and comes again byte for byte, is not parsed, trimmed or counted again.

That work was half of a hit's cost. Only the entry's name is remembered: the key, the limit and the entry
are looked up afresh, in one step, and if anything has changed the request goes the usual way.
"""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec
from flask import Response
from msgspec import Struct

from llm_server.api.body import json_response
from llm_server.api.exchange import ENVIRON_KEY, SMALL_BODY, Exchange
from llm_server.errors import GatewayError
from llm_server.pipeline import Pipeline
from llm_server.reply import Reply
from llm_server.store.callers import KnownHit
from llm_server.store.connection import StoreError

Render = Callable[[Reply], object]

PATHS = frozenset({"/v1/chat/completions", "/v1/completions", "/v1/embeddings"})
MOST_REMEMBERED = 512
_RENDER_KEY = "llm_server.render"


def whole_reply(exchange: Exchange, reply: Reply, render: Render) -> Response:
    """Answer with `render`'s JSON, which must depend on nothing but the body and the reply."""
    exchange.environ[_RENDER_KEY] = render
    return json_response(render(reply))


class Repeat(Struct, frozen=True):
    hit: KnownHit
    render: Render
    # What its entry's name was worked out from. Each is replaced when it changes.
    config: object
    engines: object


class Repeats:
    def __init__(self, app: WSGIApplication, pipeline: Pipeline) -> None:
        self._app = app
        self._pipeline = pipeline
        self._known: dict[bytes, Repeat] = {}  # the least recently used first

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        exchange: Exchange = environ[ENVIRON_KEY]
        if not (name := _name_of(exchange)):
            return self._app(environ, start_response)
        config, engines = self._pipeline.config, self._pipeline.presence.engines
        repeat = self._known.get(name)
        if repeat and repeat.config is config and repeat.engines is engines and _replay(exchange, repeat):
            assert exchange.reply
            self._remember(name, repeat)
            body = msgspec.json.encode(repeat.render(exchange.reply))
            start_response(
                "200 OK", [("content-type", "application/json"), ("content-length", str(len(body)))]
            )
            return [body]
        response = self._app(environ, start_response)
        reply, caller, render = exchange.reply, exchange.caller, environ.get(_RENDER_KEY)
        if (
            render
            and reply
            and caller
            and reply.admitted.cache == "hit"
            and reply.entry
            and not exchange.error
        ):
            hit = KnownHit(reply.entry, caller.account, reply.name, reply.model, reply.trimmed)
            self._remember(name, Repeat(hit, render, config, engines))
        return response

    def _remember(self, name: bytes, repeat: Repeat) -> None:
        self._known.pop(name, None)
        self._known[name] = repeat
        if len(self._known) > MOST_REMEMBERED:
            del self._known[next(iter(self._known))]


def _name_of(exchange: Exchange) -> bytes | None:
    environ = exchange.environ
    path = environ["PATH_INFO"]
    eligible = path in PATHS and environ["REQUEST_METHOD"] == "POST" and "HTTP_CACHE_CONTROL" not in environ
    if eligible and 0 < exchange.length <= SMALL_BODY:
        with suppress(GatewayError):
            return hashlib.sha256(f"{path} {exchange.secret}\n".encode() + exchange.data()).digest()
    return None


def _replay(exchange: Exchange, repeat: Repeat) -> bool:
    try:
        exchange.caller, exchange.reply = exchange.pipeline.replay(repeat.hit, exchange.secret, exchange.id)
    except (GatewayError, StoreError):
        return False  # the usual way meets the same trouble, and reports it
    return exchange.reply is not None
