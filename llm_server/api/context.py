"""One HTTP request: its caller, its body, its reply and its log line. Every route works through this."""

import logging
import socket
import time
from contextlib import suppress
from typing import Any, TypeVar

import flask
import gevent

from llm_server.accounts.callers import Caller
from llm_server.accounts.people import person_in
from llm_server.api.address import client_address
from llm_server.api.body import decode, refuse_compressed
from llm_server.api.causes import FailedRequest, log_line, names_of, record_failure
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import Request
from llm_server.pipeline.admission import Delivery, new_request_id
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.reply import Reply
from llm_server.runtime.logs import REQUESTS
from llm_server.scheduler.failures import CLIENT_LEFT

T = TypeVar("T")
log = logging.getLogger(REQUESTS)

ENVIRON_KEY = "llm_server.context"
# SDKs insist on some key, so these stand for having none.
NO_KEY = frozenset({"", "none", "empty", "anonymous", "not-needed", "no-key", "sk-no-key-required"})


def current() -> "RequestContext":
    ctx: RequestContext = flask.request.environ[ENVIRON_KEY]
    return ctx


class RequestContext:
    def __init__(self, pipeline: Pipeline, environ: dict[str, Any]) -> None:
        self.pipeline = pipeline
        self.environ = environ
        self.id = new_request_id()
        self.secret = _secret_in(environ)
        self.length = int(environ.get("CONTENT_LENGTH") or 0)  # of the body; 0 if it comes in chunks
        self.status = 0
        self.caller: Caller | None = None
        self.reply: Reply | None = None
        self.error: GatewayError | None = None
        self._counted = self._detached = False
        self._started = time.monotonic()
        self._asked_model = ""
        self._body = b""  # kept until the request is admitted, for the record of a refusal
        self._watcher: Any = None

    @property
    def address(self) -> str:
        return client_address(self.environ, self.pipeline.config.auth.trusted_proxies)

    @property
    def cache_use(self) -> tuple[bool, bool]:
        """Whether the response cache may be read, and whether written."""
        directives = self.environ.get("HTTP_CACHE_CONTROL", "").lower()
        return "no-cache" not in directives, "no-store" not in directives

    def authenticate(self, *, stores: bool = False) -> Caller:
        """Find the caller, and count a POST against its limit. `stores`: the route needs an account."""
        method, secret, callers = self.environ["REQUEST_METHOD"], self.secret, self.pipeline.callers
        self._counted = method == "POST"
        self.pipeline.heartbeat.check()
        person = person_in(self.environ, self.pipeline.config.auth)
        if secret.lower() in NO_KEY:
            caller = self.caller = callers.by_address(self.address, count=self._counted)
        else:
            caller = self.caller = callers.by_key(secret, count=self._counted, person=person)
        if person and not (caller.key and caller.key.frontend):
            caller.user = person.identifier
        caller.check_limit()
        if stores and caller.anonymous:
            raise GatewayError(401, "missing_api_key", "Only callers with an API key can store things here.")
        if caller.key and caller.key.role == "read-only" and method not in ("GET", "HEAD"):
            raise GatewayError(403, "read_only_key", "This key is read-only.")
        return caller

    def body(self, shape: type[T]) -> T:
        """The JSON body, whatever its content type is said to be."""
        limits = self.pipeline.config.limits
        self._body = self.read(limits.max_body_bytes)
        return decode(self._body, shape, limits)

    def submit(
        self, request: Request, *, stream: bool = False, detached: bool = False, keeps_prompt: bool = False
    ) -> Reply:
        """Send a request on its way. Its reply is closed when this HTTP request ends or its client leaves.

        A `detached` one may wait a long time, and closing it is left to the caller.
        """
        assert self.caller, "authenticate comes first"
        delivery = Delivery(
            self.id,
            stream,
            *self.cache_use,
            patient=detached,
            keeps_prompt=keeps_prompt,
            arrived=self._started,
        )
        self._asked_model = request.model
        self._stop_watching()  # a compaction may submit several, one after another
        self.reply, self._detached = self.pipeline.submit(request, self.caller, delivery), detached
        self._body = b""
        client = self.environ.get("gunicorn.socket")
        if client and not detached and self.reply.admitted.cache != "hit":
            self._watch(client)
        return self.reply

    def close(self) -> None:
        self._stop_watching()
        self.environ.pop(ENVIRON_KEY, None)  # a cycle, which only the garbage collector would free
        reply = self.reply
        if reply and not self._detached and reply.close() and not self.error:
            self.error = CLIENT_LEFT.error()
            self.error.recorded = True
        error, body, self._body = self.error, self._body, b""
        account, key = names_of(self.caller)
        ms = round((time.monotonic() - self._started) * 1000)
        route = f"{self.environ['REQUEST_METHOD']} {self.environ['PATH_INFO']}"
        line = log_line(self.id, route, error.status if error else self.status, ms, account)
        if reply:
            usage = reply.usage
            line += (
                f" model={reply.name} cache={reply.admitted.cache} prompt={usage.prompt_tokens}"
                f" cached={usage.cached_tokens} completion={usage.completion_tokens}"
            )
        if not self.caller and (not error or self.environ["PATH_INFO"] in ("/readyz", "/health")):
            log.debug(f"{line} error={error.code}" if error else line)  # probes and pages
            return
        if error:
            # The scheduler counts every request that it has admitted, except one that overflows.
            counted = self._counted and (not reply or error.code == CONTEXT_EXCEEDED)
            failed = FailedRequest(
                id=self.id,
                route=route,
                account=account,
                key=key,
                asked_model=self._asked_model,
                body=body,
                ms=ms,
                counted=counted,
            )
            line += record_failure(self.pipeline, failed, error)
        log.info(line)

    def read(self, most: int) -> bytes:
        """The body as it came, for a route that takes a file."""
        refuse_compressed(self.environ)
        length = self.length
        try:
            if length > most:
                data = b""
            else:
                data = (
                    self.environ["wsgi.input"].read(length) if length else flask.request.stream.read(most + 1)
                )
        except OSError:
            raise GatewayError(408, "body_incomplete", "The body did not arrive whole, or in time.") from None
        if max(length, len(data)) > most:
            message = f"The body is larger than the limit (max_body_bytes) of {most} bytes."
            raise GatewayError(413, "request_too_large", message)
        return data

    def _watch(self, client: socket.socket) -> None:
        """A socket that closes becomes readable, so one that waits costs no polling."""
        self._watcher = gevent.get_hub().loop.io(client.fileno(), 1)
        self._watcher.start(self._readable, client)

    def _readable(self, client: socket.socket) -> None:
        self._watcher.stop()
        gevent.spawn(self._check_client, client)

    def _check_client(self, client: socket.socket) -> None:
        if self._watcher is None:
            return
        self._stop_watching()
        with suppress(OSError):
            sent = client.recv(16, socket.MSG_PEEK)
            if sent.strip():
                return  # its next request
            if sent:  # some clients end a body with a line break that they did not count
                client.recv(len(sent))
                self._watch(client)
                return
        if self.reply:
            self.reply.interrupt(CLIENT_LEFT.error())

    def _stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None


def _secret_in(environ: dict[str, Any]) -> str:
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    secret: str = (token if scheme.lower() == "bearer" else "") or environ.get("HTTP_X_API_KEY", "")
    return secret.strip()
