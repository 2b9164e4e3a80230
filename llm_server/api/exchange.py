"""One HTTP request's dealings with the pipeline. Every dialect's routes are written in these few verbs."""

import logging
import socket
import time
from contextlib import suppress
from typing import Any, TypeVar

import flask
import gevent
import msgspec

from llm_server.api.address import client_address
from llm_server.api.body import decode
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError
from llm_server.generation import Request
from llm_server.logs import REQUESTS
from llm_server.pipeline import Pipeline
from llm_server.reply import Reply
from llm_server.store.accounts import ANONYMOUS
from llm_server.store.callers import Caller
from llm_server.store.ledger import Entry
from llm_server.terms import Delivery, new_request_id

T = TypeVar("T")
log = logging.getLogger(REQUESTS)

ENVIRON_KEY = "llm_server.exchange"
SMALL_BODY = 65536  # bytes that may be read before the key has been checked
# SDKs insist on some key, so these stand for having none.
NO_KEY = frozenset({"", "none", "empty", "anonymous", "not-needed", "no-key", "sk-no-key-required"})


def current() -> "Exchange":
    exchange: Exchange = flask.request.environ[ENVIRON_KEY]
    return exchange


class Exchange:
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
        self._data: bytes | GatewayError | None = None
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
        self.pipeline.presence.check()
        if self.caller:  # repeats.py or regulars.py has found it, and sees to the counting
            caller = self.caller
        elif secret.lower() in NO_KEY:
            caller = self.caller = callers.by_address(self.address, count=self._counted)
        else:
            caller = self.caller = callers.by_key(secret, count=self._counted)
        caller.check_limit()
        if stores and caller.anonymous:
            raise GatewayError(401, "missing_api_key", "Only callers with an API key can store things here.")
        if caller.key and caller.key.role == "read-only" and method not in ("GET", "HEAD"):
            raise GatewayError(403, "read_only_key", "This key is read-only.")
        return caller

    def body(self, shape: type[T]) -> T:
        """The JSON body, whatever its content type is said to be."""
        return decode(self.data(), shape, self.pipeline.config.limits.max_json_depth)

    def data(self) -> bytes:
        """The body. It is read once, so a second call gives the same, or raises the same."""
        if self._data is None:
            self._data = self._read(self.pipeline.config.limits.max_body_bytes)
        if isinstance(self._data, GatewayError):
            raise self._data
        return self._data

    def submit(self, request: Request, *, stream: bool = False, detached: bool = False) -> Reply:
        """Send a request on its way. Its reply is closed when this exchange ends or its client leaves.

        A `detached` one may wait a long time, and closing it is left to the caller.
        """
        assert self.caller, "authenticate comes first"
        delivery = Delivery(self.id, stream, *self.cache_use, patient=detached)
        self.reply, self._detached = self.pipeline.submit(request, self.caller, delivery), detached
        client = self.environ.get("gunicorn.socket")
        if client and not detached and self.reply.admitted.cache != "hit":
            self._watch(client)
        return self.reply

    def close(self) -> None:
        self._stop_watching()
        self.environ.pop(ENVIRON_KEY, None)  # a cycle, which only the garbage collector would free
        reply = self.reply
        if reply and not self._detached and reply.close() and not self.error:
            self.error = client_left()
        status, code = (self.error.status, self.error.code) if self.error else (self.status, "")
        account, key = "", ""
        if self.caller:
            account = ANONYMOUS if self.caller.anonymous else self.caller.account.name
            key = self.caller.key.id if self.caller.key else ""
        ms = round((time.monotonic() - self._started) * 1000)
        if self._counted and self.error and (not reply or code == CONTEXT_EXCEEDED):
            now = round(time.time() * 1000)
            self.pipeline.presence.record(Entry(self.id, now, account, key, "", status, code, total_ms=ms))

        method, path = self.environ["REQUEST_METHOD"], self.environ["PATH_INFO"]
        quiet = not self.caller and (status < 400 or path == "/readyz")  # probes and pages
        line = f"{self.id} {_quoted(method)[1:-1]} {_quoted(path[:200])} {status} {ms}ms"
        line += f" account={_quoted(account)}"
        if reply:
            usage = reply.usage
            line += (
                f" model={reply.name} cache={reply.admitted.cache} prompt={usage.prompt_tokens}"
                f" cached={usage.cached_tokens} completion={usage.completion_tokens}"
            )
        (log.debug if quiet else log.info)(f"{line} error={code}" if code else line)

    def _read(self, most: int) -> bytes | GatewayError:
        length = self.length
        try:
            if length > most:
                data = b""
            else:
                data = (
                    self.environ["wsgi.input"].read(length) if length else flask.request.stream.read(most + 1)
                )
        except OSError:
            return GatewayError(408, "body_incomplete", "The body did not arrive whole, or in time.")
        if max(length, len(data)) > most:
            message = f"The body is larger than the limit (max_body_bytes) of {most} bytes."
            return GatewayError(413, "request_too_large", message)
        return data

    def _watch(self, client: socket.socket) -> None:
        """A socket that closes becomes readable, so one that waits costs no polling."""
        self._watcher = gevent.get_hub().loop.io(client.fileno(), 1)
        self._watcher.start(self._readable, client)

    def _readable(self, client: socket.socket) -> None:
        self._watcher.stop()
        gevent.spawn(self._look_at, client)

    def _look_at(self, client: socket.socket) -> None:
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
            self.reply.interrupt(client_left())

    def _stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            self._watcher = None


def client_left() -> GatewayError:
    return GatewayError(499, "client_left", "The client closed its connection.")


def _secret_in(environ: dict[str, Any]) -> str:
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    secret: str = (token if scheme.lower() == "bearer" else "") or environ.get("HTTP_X_API_KEY", "")
    return secret.strip()


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
