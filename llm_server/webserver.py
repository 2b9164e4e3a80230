"""gunicorn with gevent, changed to reload in place, to drain promptly and to answer in OpenAI's shape."""

import gc
import logging
import math
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from ipaddress import ip_network
from typing import Any

import gevent
import msgspec
from gevent.event import Event
from gevent.pool import Pool
from gevent.server import StreamServer
from gunicorn import glogging, util
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.http import errors, wsgi
from gunicorn.workers.ggevent import GeventWorker

from llm_server import http_reply, listener
from llm_server.config import Config
from llm_server.errors import GatewayError, SetupError

log = logging.getLogger(__name__)

# Longer than proxies keep an idle connection (60 s), so that they never reuse one that we have just closed.
KEEP_ALIVE_SECONDS = 75
MAX_LINE_BYTES = 8190
MAX_HEADERS = 100
HANDOVER_SECONDS = 3


def run(config: Config, reload: Callable[[], Config], bound: socket.socket) -> None:
    log.info("Listening on %s", listener.url(*bound.getsockname()[:2]))
    _Master(_Application(config, bound.detach()), reload).run()


class _Settings:
    """Each good version of the settings, a line each, in a nameless file that forked processes share."""

    def __init__(self, config: Config) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._read = 0
        self.publish(config)

    def publish(self, config: Config) -> None:
        self._file.write(msgspec.json.encode(config) + b"\n")
        self._file.flush()

    def news(self) -> Config | None:
        """The newest version, unless this process has already had it."""
        fd = self._file.fileno()
        lines, newline, _ = os.pread(fd, os.fstat(fd).st_size - self._read, self._read).rpartition(b"\n")
        if not newline:
            return None
        self._read += len(lines) + 1
        return msgspec.json.decode(lines.rpartition(b"\n")[2], type=Config)


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, config: Config, fd: int) -> None:
        self.settings = _Settings(config)
        self.drain_seconds = config.server.drain_seconds
        self._options = {
            "bind": f"fd://{fd}",
            "backlog": 65535,
            "workers": config.server.web_processes,
            "worker_class": _Worker,
            "worker_connections": config.server.max_connections,
            "keepalive": KEEP_ALIVE_SECONDS,
            "graceful_timeout": math.ceil(self.drain_seconds) + 5,
            "limit_request_line": MAX_LINE_BYTES,
            "limit_request_field_size": MAX_LINE_BYTES,
            "limit_request_fields": MAX_HEADERS,
            "forwarded_allow_ips": ",".join(["127.0.0.1", "::1", *_networks(config)]),
            "forwarder_headers": "",
            "logger_class": _Logger,
            "loglevel": "warning",
            "control_socket_disable": True,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from llm_server.app import create_app

        try:
            return create_app(self.settings.news())
        except SetupError as error:
            log.error("%s", error)
            raise SystemExit(Arbiter.APP_LOAD_ERROR) from None


def _networks(config: Config) -> list[str]:
    return [str(ip_network(proxy, strict=False)) for proxy in config.auth.trusted_proxies]


class _Logger(glogging.Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        super().setup(cfg)
        self.error_log.handlers.clear()
        self.error_log.propagate = True


class _Master(Arbiter):  # type: ignore[misc]
    def __init__(self, app: _Application, reload: Callable[[], Config]) -> None:
        super().__init__(app)
        self._reload = reload

    def handle_hup(self) -> None:
        # gunicorn would replace its workers, which cuts off any stream that outlasts the drain.
        try:
            self.app.settings.publish(self._reload())
        except SetupError as error:
            log.error("Keeping the old settings: %s", error)
        else:
            self.kill_workers(signal.SIGHUP)

    def handle_usr2(self) -> None:
        log.warning("SIGUSR2 is not supported. To upgrade, start a new web process and drain this one.")


class _Worker(GeventWorker):  # type: ignore[misc]
    # gunicorn resets these to their default action, which for SIGHUP is to die.
    SIGNALS = tuple(number for number in GeventWorker.SIGNALS if number != signal.SIGHUP)

    alive: bool
    answering = 0

    def run(self) -> None:
        gc.freeze()  # what is loaded by now stays, so the collector need not go through it again and again
        gevent.config.track_greenlet_tree = False
        wsgi.Response = http_reply.Response
        pipeline = self.wsgi.extensions["llm_server"]
        (bound,) = self.sockets
        bound.setblocking(True)
        server = StreamServer(bound, partial(self.handle, bound), spawn=Pool(self.worker_connections))
        if self.cfg.workers > 1:
            server.max_accept = 1
        server.start()
        try:
            self._serve(pipeline)
            server.close()
            self._finish_requests(self.app.drain_seconds)
        finally:
            pipeline.close()
        if self.answering:
            log.warning("%d requests outlasted server.drain_seconds", self.answering)
            self._finish_requests(1)

    def _serve(self, pipeline: Any) -> None:
        from llm_server.store.connection import StoreError

        woken = Event()

        def stop() -> None:
            self.alive = False
            woken.set()

        gevent.signal_handler(signal.SIGTERM, stop)
        gevent.signal_handler(signal.SIGHUP, woken.set)
        pending = None
        while self.alive and os.getppid() == self.ppid:
            self.tmp.notify()
            if pending := self.app.settings.news() or pending:
                try:
                    _await_workers(pipeline, pending)
                    pipeline.reload(pending)
                except StoreError as error:
                    log.warning("The reload is waiting for Redis: %s", error)
                else:
                    pending = None
                    log.info("Reloaded the settings")
            woken.wait(1)
            woken.clear()
        self.alive = False

    def _finish_requests(self, seconds: float) -> None:
        """Wait for requests, not for connections as gunicorn does: an idle one would hold up the exit."""
        deadline = time.monotonic() + seconds
        # A connection that was just accepted has its request on the way.
        gevent.sleep(0.1)
        while self.answering and time.monotonic() < deadline:
            self.tmp.notify()
            gevent.sleep(0.05)

    def handle_request(self, *request: Any) -> None:
        self.answering += 1
        try:
            super().handle_request(*request)
        finally:
            self.answering -= 1

    def handle_error(self, req: Any, client: Any, addr: Any, exc: BaseException) -> None:
        if not isinstance(exc, Exception):
            return
        error = _explain(exc)
        if error.status == 500:
            log.error("A request failed outside the application", exc_info=exc)
        else:
            # gunicorn's own message quotes the offending line, which may hold a key.
            log.info("Refused a request from %s: %s", addr[0], error.message)
        fields = {"message": error.message, "type": error.type, "param": None, "code": error.code}
        body = msgspec.json.encode({"error": fields})
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with suppress(OSError):
            util.write_nonblock(client, head.encode() + body)
        # Closing with the request unread would reset the connection before the client has read why.
        util.close_graceful(client, max_drain=2**20)


def _await_workers(pipeline: Any, config: Config) -> None:
    """Workers reload at the same moment. Keep to the old backends until they have seen the new ones."""
    new = config.backends.keys() - pipeline.config.backends.keys()
    deadline = time.monotonic() + HANDOVER_SECONDS
    while new - pipeline.presence.engines.keys() and time.monotonic() < deadline:
        gevent.sleep(0.1)
        pipeline.presence.beat()


def _explain(error: Exception) -> GatewayError:
    if isinstance(error, errors.LimitRequestLine):
        return GatewayError(414, "url_too_long", f"The request line is longer than {MAX_LINE_BYTES} bytes.")
    if isinstance(error, errors.LimitRequestHeaders):
        limit = f"A request may have {MAX_HEADERS} headers of {MAX_LINE_BYTES} bytes each."
        return GatewayError(431, "headers_too_large", limit)
    ours = (errors.InvalidResponseHeader, errors.InvalidResponseHeaderName)
    if type(error).__module__ == errors.__name__ and not isinstance(error, ours):
        return GatewayError(400, "invalid_http", f"The request is not valid HTTP ({type(error).__name__}).")
    return GatewayError(500, "internal_error", "The server failed. Its log has the details.")
