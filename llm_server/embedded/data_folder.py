"""The data folder: who may use it now, and what a running `serve` leaves there for other commands."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from llm_server.config import Config, ServerConfig
from llm_server.errors import SetupError

LOCK_WAIT_SECONDS = 60


class DataFolder:
    def __init__(self, server: ServerConfig) -> None:
        self.root = Path(server.data_dir)
        self.admin_key = self.root / "admin.key"
        self.redis = self.root / "redis"
        self.states = self.root / "states"
        self.logs = self.root / "logs"
        self.run = self.root / "run"
        self.settings = self.run / "settings.json"
        self.engine_key = self.run / "engine.key"
        self.ports = self.run / "ports.json"
        self.pid = self.run / "serve.pid"

    @contextmanager
    def lock(self, unless: Callable[[], object]) -> Iterator[int | None]:
        """The right to run the embedded Redis, as a file descriptor. None once `unless()` is true."""
        for folder in (self.root, self.redis, self.states, self.logs, self.run):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        with (self.run / "lock").open("w") as file:
            while not (held := _try_lock(file.fileno(), fcntl.LOCK_EX)) and not unless():
                if time.monotonic() > deadline:
                    raise SetupError(f"Another llm-server command is using {self.root}.")
                time.sleep(0.05)
            yield file.fileno() if held else None

    @contextmanager
    def serving(self) -> Iterator[int]:
        with self.lock(unless=self.serve_pid) as lock:
            if lock is None:
                raise SetupError(
                    f"llm-server is already serving from {self.root} (process {self.serve_pid()}). "
                    "Stop it, or give this one another --data-dir."
                )
            self.settings.unlink(missing_ok=True)
            with self.pid.open("w") as file:
                # The lock, unlike the number, cannot outlive the process.
                fcntl.flock(file, fcntl.LOCK_EX)
                print(os.getpid(), file=file, flush=True)
                try:
                    yield lock
                finally:
                    for path in (self.settings, self.engine_key, self.pid):
                        path.unlink(missing_ok=True)

    def serve_pid(self) -> str:
        """Empty unless `serve` is running on this folder."""
        try:
            with self.pid.open() as file:
                return "" if _try_lock(file.fileno(), fcntl.LOCK_SH) else file.read().strip()
        except (FileNotFoundError, PermissionError):
            return ""

    def running_config(self) -> Config | None:
        """What a running `serve` gave its parts: its flags applied, and embedded engines as backends."""
        try:
            return msgspec.json.decode(self.settings.read_bytes(), type=Config) if self.serve_pid() else None
        except FileNotFoundError:
            return None


def write_private(path: Path, content: bytes) -> None:
    """Replace the file in one step, with one that only its owner can read."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
