"""The embedded Redis: durable, never evicting, and reachable only by this user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_server.config import ServerConfig
from llm_server.embedded import downloads
from llm_server.embedded.data_folder import DataFolder
from llm_server.embedded.probes import redis_reply
from llm_server.embedded.processes import Part, Stopping, Supervisor
from llm_server.errors import SetupError


def start_redis(supervisor: Supervisor, server: ServerConfig) -> None:
    folder, path = DataFolder(server), server.socket_path
    _make_private(path.parent)
    if redis_reply(path):
        raise SetupError(f"A Redis already listens at {path}. Stop it, or use it with --redis-url.")
    options: dict[str, str | Path | int] = {
        "port": 0,
        "unixsocket": path,
        "unixsocketperm": 600,
        "dir": folder.redis,
        "save": "",
        "appendonly": "yes",
        "appendfsync": "everysec",
        "maxmemory-policy": "noeviction",
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    program = downloads.program("valkey-server", supervisor.run)
    part = Part("Redis", [program, *flags], folder.logs / "redis.log")
    supervisor.start(part)
    supervisor.await_ready(part, lambda: redis_reply(path) == b"+PONG")


@contextmanager
def borrowed_redis(server: ServerConfig) -> Iterator[None]:
    """The embedded Redis for one command: that of a running `serve`, or else one started for the moment."""
    folder = DataFolder(server)
    with folder.lock(
        unless=lambda: folder.serve_pid() and redis_reply(server.socket_path) == b"+PONG"
    ) as lock:
        if lock is not None:
            _make_private(server.socket_path.parent)
        if lock is None or redis_reply(server.socket_path):
            yield
            return
        with Supervisor(lock) as supervisor:
            try:
                start_redis(supervisor, server)
            except Stopping:
                raise KeyboardInterrupt from None
            supervisor.release_signals()
            yield


def _make_private(folder: Path) -> None:
    # The folder may be under /tmp, where another user could have made it first.
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SetupError(f"{folder} belongs to another user, so Redis cannot listen there privately.")
    folder.chmod(0o700)
