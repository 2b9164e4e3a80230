"""The life of one of gunicorn's workers: it serves, takes new settings in place, and drains promptly."""

import logging
import os
import signal
import socket
import sys
import time
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Pool
from gevent.server import StreamServer

from llm_server.config import Config
from llm_server.pipeline.core import Pipeline
from llm_server.runtime.greenlets import tune_gc
from llm_server.store.connection import StoreError
from llm_server.web.connection import Connections

log = logging.getLogger(__name__)

HANDOVER_SECONDS = 3
_UNSENT_BYTES = 128 * 1024  # the most of a reply that waits in the kernel for a slow reader


def work(worker: Any) -> None:
    """`worker` is gunicorn's, with the app loaded."""
    tune_gc()
    pipeline: Pipeline = worker.wsgi.extensions["llm_server"]
    settings = pipeline.config.server
    bound = socket.socket(fileno=worker.sockets[0].sock.detach())
    # By default a full socket becomes writable only after megabytes have left, so slow looks like silent.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    connections = Connections(worker.wsgi, _environ(bound, settings.web_processes))
    server = StreamServer(bound, connections.serve, spawn=Pool(settings.max_connections))
    if settings.web_processes > 1:
        server.max_accept = 1
    server.start()
    try:
        _serve(worker, pipeline)
        connections.draining = True
        server.close()
        _finish_requests(worker, connections, settings.drain_seconds)
    finally:
        pipeline.close()
    if connections.answering:
        log.warning("%d requests outlasted server.drain_seconds", connections.answering)
        _finish_requests(worker, connections, 1)


def _environ(bound: socket.socket, processes: int) -> dict[str, Any]:
    host, port = bound.getsockname()[:2]
    return {
        "SERVER_NAME": host,
        "SERVER_PORT": str(port),
        "SCRIPT_NAME": "",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.errors": sys.stderr,
        "wsgi.input_terminated": True,
        "wsgi.multithread": True,
        "wsgi.multiprocess": processes > 1,
        "wsgi.run_once": False,
    }


def _serve(worker: Any, pipeline: Pipeline) -> None:
    woken = Event()

    def stop() -> None:
        worker.alive = False
        woken.set()

    gevent.signal_handler(signal.SIGTERM, stop)
    gevent.signal_handler(signal.SIGHUP, woken.set)
    pending = None
    while worker.alive and os.getppid() == worker.ppid:
        worker.notify()
        if pending := worker.app.settings.poll() or pending:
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


def _await_workers(pipeline: Pipeline, config: Config) -> None:
    """Wait briefly until the job workers, which reload at the same time, have seen any new backends."""
    new = config.backends.keys() - pipeline.config.backends.keys()
    deadline = time.monotonic() + HANDOVER_SECONDS
    while new - pipeline.heartbeat.engines.keys() and time.monotonic() < deadline:
        gevent.sleep(0.1)
        pipeline.heartbeat.beat()


def _finish_requests(worker: Any, connections: Connections, seconds: float) -> None:
    """Wait for requests, not for connections: an idle one would hold up the exit."""
    deadline = time.monotonic() + seconds
    # A connection that was just accepted has its request on the way.
    gevent.sleep(0.1)
    while connections.answering and time.monotonic() < deadline:
        worker.notify()
        gevent.sleep(0.05)
