"""A request that was a cache hit, and comes again byte for byte, is neither parsed nor rendered again.

The key, the limit and the entry are looked up afresh, in one step, and if anything has changed the request
goes the usual way.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import gevent
from flask import Response
from msgspec import Raw, Struct
from msgspec.json import encode

from llm_server.api.body import json_response
from llm_server.api.exchange import ENVIRON_KEY, SMALL_BODY, Exchange
from llm_server.api.openai.replies import renewed
from llm_server.errors import GatewayError
from llm_server.pipeline import Pipeline
from llm_server.reply import Reply
from llm_server.store.callers import KnownHit
from llm_server.store.connection import StoreError

PATHS = frozenset({"/v1/chat/completions", "/v1/completions", "/v1/embeddings"})
MOST_REMEMBERED = 512
FORGET_SECONDS = 60  # so that a reply's text does not outlast its entry for long
MOST_ENTRY_BYTES = 16384
MOST_ANSWER_BYTES = 131072  # `echo` and `n` can make a megabyte of a small entry
_ANSWER_KEY = "llm_server.answer"


def whole_reply(exchange: Exchange, answer: dict[str, Any]) -> Response:
    """But for its heading, `answer` must depend on nothing but the request's body and the reply."""
    exchange.environ[_ANSWER_KEY] = answer
    return json_response(answer)


class Repeat(Struct, frozen=True):
    hit: KnownHit
    reply: Reply
    answer: dict[str, Any]
    # What its entry's name was worked out from. Each is replaced when it changes.
    config: object
    engines: object


class Repeats:
    def __init__(self, app: WSGIApplication, pipeline: Pipeline) -> None:
        self._app = app
        self._pipeline = pipeline
        self._known: dict[bytes, Repeat] = {}  # the least recently used first
        self._forgetting = gevent.get_hub().loop.timer(FORGET_SECONDS, FORGET_SECONDS, ref=False)
        self._forgetting.start(self._known.clear)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        exchange: Exchange = environ[ENVIRON_KEY]
        if not (name := _name_of(exchange)):
            return self._app(environ, start_response)
        config, engines = self._pipeline.config, self._pipeline.presence.engines
        repeat = self._known.get(name)
        if repeat and repeat.config is config and repeat.engines is engines and _holds(exchange, repeat.hit):
            exchange.reply = repeat.reply
            self._remember(name, repeat)
            body = encode(renewed(repeat.answer))
            start_response(
                "200 OK", [("content-type", "application/json"), ("content-length", str(len(body)))]
            )
            return [body]
        self._known.pop(name, None)
        response = self._app(environ, start_response)
        reply, caller, answer = exchange.reply, exchange.caller, environ.pop(_ANSWER_KEY, None)
        if answer and reply and caller and reply.admitted.cache == "hit" and reply.entry:
            (events,) = reply.admitted.backlog
            if len(events) <= MOST_ENTRY_BYTES:
                hit = KnownHit(reply.entry, events, reply.name, encode(caller.account))
                answer = {key: Raw(encode(each)) if key != "id" else each for key, each in answer.items()}
                if sum(map(len, answer.values())) <= MOST_ANSWER_BYTES:
                    self._remember(name, Repeat(hit, reply, answer, config, engines))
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
            return hashlib.blake2b(f"{path} {exchange.secret}\n".encode() + exchange.data()).digest()
    return None


def _holds(exchange: Exchange, hit: KnownHit) -> bool:
    """Also finds the caller, and counts the request."""
    pipeline = exchange.pipeline
    try:
        pipeline.presence.check()
        exchange.caller, holds = pipeline.callers.with_hit(exchange.secret, exchange.id, hit)
    except (GatewayError, StoreError):
        return False  # the usual way meets the same trouble, and reports it
    return holds
