"""The life of `llm-server serve`: start everything, reload on SIGHUP, and end in order."""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from llm_server import listener
from llm_server.config import Config, ServerConfig
from llm_server.embedded.data_folder import DataFolder, write_private
from llm_server.embedded.engines import KEY_VARIABLE, Engines
from llm_server.embedded.local_redis import start_redis
from llm_server.embedded.probes import http_get
from llm_server.embedded.processes import Part, Stopping, Supervisor
from llm_server.errors import SetupError

log = logging.getLogger(__name__)

READY_WAIT_SECONDS = 10


def run(config: Config, reload: Callable[[], Config], announce: Callable[[str, bool], None]) -> None:
    """Blocks until SIGTERM or SIGINT. `announce` gets the URL, and whether a backend is up."""
    folder = DataFolder(config.server)
    with (
        folder.serving() as lock,
        listener.bind(config.server) as bound,
        Supervisor(lock) as supervisor,
    ):
        stack = _Stack(supervisor, folder, bound)
        try:
            ready = stack.start(config)
            announce(listener.url(*listener.local_address(bound)), ready)
            while supervisor.wait(lambda: signal.SIGHUP in supervisor.signals, interval=0.5):
                supervisor.signals.discard(signal.SIGHUP)
                stack.reload(reload)
        except Stopping:
            stack.drain(config.server.drain_seconds)


class _Stack:
    def __init__(self, supervisor: Supervisor, folder: DataFolder, bound: socket.socket) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self._bound = bound
        self._engines = Engines(supervisor, folder)
        # The parts get finished settings, in which the flags have already beaten these variables.
        applied = {f"LLM_SERVER_{name.upper()}" for name in ServerConfig.__struct_fields__}
        env = {name: value for name, value in os.environ.items() if name not in applied}
        self._env = env | {KEY_VARIABLE: self._engines.key}
        fd = bound.fileno()
        # The port stays ours while the web server restarts, so clients wait instead of being refused.
        self._web = Part(
            "The web server", self._command("web", "--listen-fd", str(fd)), env=self._env, fds=[fd]
        )
        self._worker = Part("The worker", self._command("worker"), env=self._env)

    def start(self, config: Config) -> bool:
        if not config.server.redis_url:
            start_redis(self._supervisor, config.server)
        # This also finds a wrong redis_url before a model is downloaded.
        self._publish(config)
        if self._supervisor.run(self._command("keys", "first-admin"), self._env).returncode:
            raise SetupError("The server was not started.")
        self._publish(self._engines.resolve(config))
        self._engines.retire(0)
        address = listener.local_address(self._bound)
        self._supervisor.start(self._worker)
        self._supervisor.start(self._web)
        self._supervisor.await_ready(self._web, lambda: http_get(address, "/healthz") is not None)
        ready = self._supervisor.wait(
            lambda: not self._worker.running or http_get(address, "/readyz") is not None, READY_WAIT_SECONDS
        )
        self._supervisor.await_ready(self._worker, lambda: True)
        return ready

    def reload(self, load: Callable[[], Config]) -> None:
        try:
            config = load()
            self._publish(self._engines.resolve(config))
        except (SetupError, OSError) as error:
            log.error("Keeping the old settings: %s", error)
            return
        self._worker.send(signal.SIGHUP)
        self._web.send(signal.SIGHUP)
        self._engines.retire(config.limits.max_generation_seconds)

    def drain(self, seconds: float) -> None:
        if self._web.running and signal.SIGINT not in self._supervisor.signals:
            log.info("Finishing the requests in progress, for up to %g s", seconds)
        self._bound.close()
        deadline = time.monotonic() + seconds
        # Requests that the web server has accepted still need the worker, so it goes second.
        for part in (self._web, self._worker):
            self._supervisor.drain(part, max(0, deadline - time.monotonic()) + 3)

    def _publish(self, config: Config) -> None:
        # With --port 0, this is how other commands learn the port.
        config = replace(config, server=replace(config.server, port=self._bound.getsockname()[1]))
        write_private(self._folder.settings, msgspec.json.encode(config))

    def _command(self, *words: str) -> list[str]:
        # -P: a folder called `workers` in the current directory must not be imported in place of ours.
        return [sys.executable, "-P", "-m", "llm_server", *words, "--config", str(self._folder.settings)]
