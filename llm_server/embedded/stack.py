"""The lives of `serve` and `worker --device`: start everything, reload on SIGHUP, and end in order."""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection

import msgspec
from msgspec.structs import replace

from llm_server.config import Config, ServerConfig
from llm_server.embedded.data_folder import DataFolder, write_private
from llm_server.embedded.hosting import Hosting
from llm_server.embedded.local_redis import start_redis
from llm_server.embedded.probes import http_get
from llm_server.embedded.processes import Child, Stopping, Supervisor
from llm_server.errors import SetupError
from llm_server.runtime import listener

log = logging.getLogger(__name__)

READY_WAIT_SECONDS = 10


def run(
    config: Config,
    reload: Callable[[], Config],
    announce: Callable[[str, bool], None],
    devices: Collection[str] = (),
) -> None:
    """Blocks until SIGTERM or SIGINT. `announce` gets the URL, and whether a backend is up."""
    folder = DataFolder(config.server)
    with (
        folder.serving() as lock,
        listener.bind(config.server) as bound,
        Supervisor(lock) as supervisor,
    ):
        stack = _Service(supervisor, folder, Hosting(supervisor, folder, devices, shared=False), bound)
        try:
            ready = stack.start(config)
            announce(listener.url(*listener.local_address(bound)), ready)
            stack.reload_on_signal(reload)
        except Stopping:
            stack.drain(config.server.drain_seconds)


def run_devices(config: Config, reload: Callable[[], Config], devices: Collection[str]) -> None:
    """A worker and the engines of some devices. Blocks until SIGTERM or SIGINT."""
    own = os.path.join(config.server.data_dir, "devices", "+".join(sorted(devices)))
    folder = DataFolder(replace(config.server, data_dir=own))
    with folder.serving() as lock, Supervisor(lock) as supervisor:
        stack = _Machine(supervisor, folder, Hosting(supervisor, folder, devices, shared=True))
        try:
            stack.start_engines(config)
            stack.await_engines(config)
            log.info("Running %s", ", ".join(devices))
            stack.reload_on_signal(reload)
        except Stopping:
            stack.drain(config.server.drain_seconds)


class _Machine:
    """Engines, and the worker that runs their jobs."""

    def __init__(self, supervisor: Supervisor, folder: DataFolder, hosting: Hosting) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self._hosting = hosting
        # Drop LLM_SERVER_* settings from the children's environment, where they would override the flags.
        applied = {f"LLM_SERVER_{name.upper()}" for name in ServerConfig.__struct_fields__}
        self._env = {name: value for name, value in os.environ.items() if name not in applied}
        command = self._command("worker", "--launcher", folder.launcher_name())
        self._worker = Child("The worker", command, env=self._env)
        self._parts = [self._worker]

    def start_engines(self, config: Config) -> None:
        self._publish(self._hosting.stage(config))
        self._hosting.commit()
        self._supervisor.start(self._worker)

    def await_engines(self, config: Config) -> None:
        self._hosting.settle(config, lambda: self._worker.running)
        self._supervisor.await_ready(self._worker, lambda: True)

    def reload_on_signal(self, load: Callable[[], Config]) -> None:
        signals = self._supervisor.signals
        while self._supervisor.wait(lambda: signal.SIGHUP in signals, interval=0.5):
            signals.discard(signal.SIGHUP)
            try:
                config = self._hosting.stage(load())
                self._hosting.settle(config)
                self._publish(config)
                self._hosting.commit()
            except (SetupError, OSError) as error:
                log.error("Keeping the old settings: %s", error)
                self._hosting.roll_back()
            else:
                for part in self._parts:
                    part.send(signal.SIGHUP)

    def drain(self, seconds: float) -> None:
        self._hosting.resign()
        self._supervisor.drain(self._worker, seconds + 3)

    def _publish(self, config: Config) -> None:
        write_private(self._folder.settings, msgspec.json.encode(config))

    def _command(self, *words: str) -> list[str]:
        # -P: a folder called `workers` in the current directory must not be imported in place of ours.
        return [sys.executable, "-P", "-m", "llm_server", *words, "--config", str(self._folder.settings)]


class _Service(_Machine):
    """Those, with Redis and the web server."""

    def __init__(
        self, supervisor: Supervisor, folder: DataFolder, hosting: Hosting, bound: socket.socket
    ) -> None:
        super().__init__(supervisor, folder, hosting)
        self._bound = bound
        fd = bound.fileno()
        # The supervisor keeps the port open, so clients wait while the web server restarts.
        self._web = Child(
            "The web server", self._command("web", "--listen-fd", str(fd)), env=self._env, fds=[fd]
        )
        self._parts.append(self._web)

    def start(self, config: Config) -> bool:
        if not config.server.redis_url:
            start_redis(self._supervisor, config.server)
        # This also finds a wrong redis_url before a model is downloaded.
        self._publish(config)
        if self._supervisor.run(self._command("keys", "first-admin"), self._env).returncode:
            raise SetupError("The server was not started.")
        self.start_engines(config)
        address = listener.local_address(self._bound)
        self._supervisor.start(self._web)
        self._supervisor.await_ready(self._web, lambda: http_get(address, "/healthz") is not None)
        self._hosting.settle(config, lambda: self._worker.running)
        ready = self._supervisor.wait(
            lambda: not self._worker.running or http_get(address, "/readyz") is not None, READY_WAIT_SECONDS
        )
        self._supervisor.await_ready(self._worker, lambda: True)
        return ready

    def drain(self, seconds: float) -> None:
        if self._web.running and signal.SIGINT not in self._supervisor.signals:
            log.info("Finishing the requests in progress, for up to %g s", seconds)
        self._bound.close()
        deadline = time.monotonic() + seconds
        # Requests that the web server has accepted still need the worker, so it goes second.
        self._supervisor.drain(self._web, seconds + 3)
        super().drain(max(0, deadline - time.monotonic()))

    def _publish(self, config: Config) -> None:
        # With --port 0, this is how other commands learn the port.
        super()._publish(replace(config, server=replace(config.server, port=self._bound.getsockname()[1])))
