"""The data folder: its lock, and the files that a running `serve` writes for other commands."""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from llm_server.config import Config, ServerConfig
from llm_server.errors import SetupError

LOCK_WAIT_SECONDS = 60
ENGINE_ID_LENGTH = 12
_ANY_ENGINE = "[0-9a-f]" * ENGINE_ID_LENGTH


class DataFolder:
    def __init__(self, server: ServerConfig) -> None:
        self.root = Path(server.data_dir)
        self.admin_key = self.root / "admin.key"
        self.redis = self.root / "redis"
        self.states = self.root / "states"
        self.logs = self.root / "logs"
        self.run = self.root / "run"
        self.settings = self.run / "settings.json"
        self.ports = self.run / "ports.json"
        self.pid = self.run / "serve.pid"

    @contextmanager
    def lock(self, unless: Callable[[], object]) -> Iterator[int | None]:
        """Lock the embedded Redis's files. Yields the descriptor, or None once `unless()` is true."""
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
                # Lock the pid file: a pid can go stale, but the lock ends with the process.
                fcntl.flock(file, fcntl.LOCK_EX)
                print(os.getpid(), file=file, flush=True)
                try:
                    yield lock
                finally:
                    for path in (self.settings, self.pid):
                        path.unlink(missing_ok=True)

    def serve_pid(self) -> str:
        """Empty unless `serve` is running on this folder."""
        try:
            with self.pid.open() as file:
                return "" if _try_lock(file.fileno(), fcntl.LOCK_SH) else file.read().strip()
        except (FileNotFoundError, PermissionError):
            return ""

    def running_config(self) -> Config | None:
        """A running `serve`'s settings: its flags applied, and the devices that it has found."""
        try:
            return msgspec.json.decode(self.settings.read_bytes(), type=Config) if self.serve_pid() else None
        except FileNotFoundError:
            return None

    def launcher_name(self) -> str:
        """The same after a restart, which can therefore take its devices back at once."""
        path = self.run / "launcher"
        if not path.exists():
            write_private(path, secrets.token_hex(8).encode())
        return path.read_text()

    def engine_log(self, id: str) -> Path:
        return self.logs / f"engine-{id}.log"

    def remove_engines_except(self, kept: Collection[str], kept_logs: Collection[str]) -> None:
        """Delete the snapshots of other engines: none can load them, and nothing else deletes them."""
        # Match only engine ids: the folder may also hold an outside engine's state_dir, or the user's files.
        for path in self.states.glob(_ANY_ENGINE):
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)
        for path in self.logs.glob(self.engine_log(_ANY_ENGINE).name):
            if path.stem.removeprefix("engine-") not in {*kept, *kept_logs}:
                path.unlink(missing_ok=True)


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
