"""gunicorn's master, which forks the workers and hands them new settings. It loads no gevent or Flask."""

import logging
import math
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from typing import Any

import msgspec
from gunicorn import glogging
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.workers.base import Worker

from llm_server.config import Config
from llm_server.errors import SetupError
from llm_server.runtime import listener

log = logging.getLogger(__name__)


def run(config: Config, reload: Callable[[], Config], bound: socket.socket) -> None:
    log.info("Listening on %s", listener.url(*bound.getsockname()[:2]))
    _Master(_Application(config, bound.detach()), reload).run()


class _Settings:
    """Passes reloaded settings to forked processes: one JSON line per version, in a shared temporary file."""

    def __init__(self, config: Config) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._read = 0
        self.publish(config)

    def publish(self, config: Config) -> None:
        self._file.write(msgspec.json.encode(config) + b"\n")
        self._file.flush()

    def poll(self) -> Config | None:
        """The newest settings, or None if this process has already read them."""
        fd = self._file.fileno()
        lines, newline, _ = os.pread(fd, os.fstat(fd).st_size - self._read, self._read).rpartition(b"\n")
        if not newline:
            return None
        self._read += len(lines) + 1
        return msgspec.json.decode(lines.rpartition(b"\n")[2], type=Config)


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, config: Config, fd: int) -> None:
        self.settings = _Settings(config)
        self._options = {
            "bind": f"fd://{fd}",
            "backlog": 65535,
            "workers": config.server.web_processes,
            "worker_class": _Worker,
            "graceful_timeout": math.ceil(config.server.drain_seconds) + 5,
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
            return create_app(self.settings.poll())
        except SetupError as error:
            log.error("%s", error)
            raise SystemExit(Arbiter.APP_LOAD_ERROR) from None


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


class _Worker(Worker):  # type: ignore[misc]
    # gunicorn resets these to their default action, which for SIGHUP is to die.
    SIGNALS = tuple(number for number in Worker.SIGNALS if number != signal.SIGHUP)

    def init_process(self) -> None:
        from gevent import monkey

        monkey.patch_all()
        super().init_process()

    def run(self) -> None:
        from llm_server.web.worker import work

        work(self)

    def handle_quit(self, *signal_and_frame: Any) -> None:
        import gevent

        gevent.spawn(super().handle_quit, *signal_and_frame)  # it sleeps, which a signal handler may not
