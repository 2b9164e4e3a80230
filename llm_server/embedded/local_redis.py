"""The embedded Redis: durable, never evicting, and reachable only by this user."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_server.config import ServerConfig
from llm_server.embedded import downloads
from llm_server.embedded.data_folder import DataFolder
from llm_server.embedded.probes import redis_reply
from llm_server.embedded.processes import Child, Stopping, Supervisor
from llm_server.errors import SetupError

_LAST_SHARED_FORMAT = b"REDIS0011"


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
    program = downloads.program(program_for(folder.redis), supervisor.run)
    child = Child("Redis", [program, *flags], folder.logs / "redis.log")
    supervisor.start(child)
    supervisor.await_ready(child, lambda: _has_loaded(path))


def program_for(folder: Path) -> str:
    """The server that can read a folder's data. Since their fork, neither reads the other's snapshots."""
    for path in (*folder.glob("appendonlydir/*.base.rdb"), *folder.glob("**/appendonly.aof")):
        with path.open("rb") as file:
            header = file.read(64)  # the format's name and version, and then the version of its writer
        if header.startswith(b"VALKEY") or b"valkey-ver" in header:
            return "valkey-server"
        if header.startswith(b"REDIS") and header[:9] > _LAST_SHARED_FORMAT:
            return "redis-server"
    return "redis-server" if shutil.which("redis-server") else "valkey-server"


@contextmanager
def borrowed_redis(server: ServerConfig) -> Iterator[None]:
    """The embedded Redis for one command: that of a running `serve`, or else a temporary one."""
    folder = DataFolder(server)
    with folder.lock(unless=lambda: folder.serve_pid() and _has_loaded(server.socket_path)) as lock:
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


def _has_loaded(path: Path) -> bool:
    # A Redis that cannot write to its disk answers PING with MISCONF. Waiting would not change that.
    return redis_reply(path).startswith((b"+PONG", b"-MISCONF"))


def _make_private(folder: Path) -> None:
    # The folder may be under /tmp, where another user could have made it first.
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SetupError(f"{folder} belongs to another user, so Redis cannot listen there privately.")
    folder.chmod(0o700)
