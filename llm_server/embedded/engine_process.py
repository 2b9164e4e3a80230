"""One load of one engine: its process from start to end, and what its log says."""

import os
import random
import re
import signal
import socket
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from llm_server.backends.endpoint import LaunchedBackend
from llm_server.embedded import keeper
from llm_server.embedded.engines import Engine
from llm_server.embedded.processes import Child, Supervisor
from llm_server.errors import SetupError
from llm_server.scheduler.devices import HIDDEN_CAUSE, Ended, for_clients

STOP_SECONDS = keeper.UNLOAD_SECONDS + 3  # then it is killed
# Below the ephemeral port range, so that an engine's port is likely to be free at the next start too.
_PORTS = range(20000, 32768)
_KEY_VARIABLES = ("LLAMA_API_KEY", "VLLM_API_KEY", "ENGINE_API_KEY")
_PLACEHOLDER = re.compile(r"\{(host|port|key|state_dir)\}")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TELLS_CAUSE = re.compile(r"error|fail|out of memory|cannot|unable|invalid|exception", re.IGNORECASE)
_TAIL_BYTES, _TAIL_LINES = 8192, 40
_CAUSE_LINES, _CAUSE_CHARS = 5, 600


class EngineProcess:
    """Nothing here waits, since one launcher looks after many engines."""

    def __init__(
        self,
        engine: Engine,
        backend: LaunchedBackend,
        load: int,
        env: Mapping[str, str],
        log_file: Path,
        supervisor: Supervisor,
    ) -> None:
        self.engine = engine
        self.backend = backend
        self.load = load
        self.loaded = False
        self._supervisor = supervisor
        self._log_file = log_file
        self._log_start = self.log_size
        self._started = time.monotonic()
        self._stopped: float | None = None
        self._failure = ""
        host, port = address_of(backend)
        values = {"host": host, "port": str(port), "key": backend.key, "state_dir": backend.state_dir}
        command = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in engine.command]
        env = os.environ | dict(env) | dict.fromkeys(_KEY_VARIABLES, backend.key)
        self._child = Child(engine.title, command, log_file, env=env)
        try:
            if not is_free(host, port):
                raise SetupError(f"{engine.title} cannot listen: its port is in use.")
            if backend.state_dir:
                Path(backend.state_dir).mkdir(parents=True, exist_ok=True)
            supervisor.start(self._child)
        except (SetupError, OSError) as error:
            self._failure = str(error)

    @property
    def running(self) -> bool:
        return self._child.running

    @property
    def was_stopped(self) -> bool:
        """As the scheduler ordered, and not for a fault."""
        return self._stopped is not None and not self._failure

    @property
    def log_size(self) -> int:
        try:
            return self._log_file.stat().st_size
        except OSError:
            return 0

    def stop(self) -> None:
        if self._stopped is None:
            self._stopped = time.monotonic()
            self._child.send(keeper.UNLOAD if self.engine.model.command else signal.SIGINT)

    def enforce_time_limits(self) -> None:
        now, seconds = time.monotonic(), self.engine.model.load_seconds
        if self._stopped is None and not self.loaded and now - self._started > seconds:
            self._failure = f"{self.engine.title} did not answer within {seconds:g} s (load_seconds)."
            self.stop()
        elif self._stopped is not None and now - self._stopped > STOP_SECONDS:
            self._child.send(signal.SIGKILL)

    def finish(self) -> Ended:
        """Clear up after a process that has ended."""
        self._supervisor.stop(self._child)
        how, lines = self._failure or f"{self._child.how_it_ended()}.", self.log_tail().splitlines()
        cause = "\n  ".join([f"{how} The end of {self._log_file}:", *lines[-15:]]) if lines else how
        # The log of an engine that has served requests may hold somebody's prompt.
        telling = [] if self.loaded else [*filter(_TELLS_CAUSE.search, lines)] or lines
        said = " ".join(line.strip() for line in telling[-_CAUSE_LINES:])[-_CAUSE_CHARS:]
        public = for_clients(f"{how} Its log says: {said}" if said else how, self.backend.url)
        return Ended(
            self.engine.id, self.load, cause, public if self.engine.model.expose_name else HIDDEN_CAUSE
        )

    def log_tail(self) -> str:
        """Of this load alone, without the key."""
        size, data = self.log_size, b""
        with suppress(OSError), self._log_file.open("rb") as file:
            file.seek(max(size - _TAIL_BYTES, self._log_start if self._log_start <= size else 0))
            data = file.read(_TAIL_BYTES)
        text = _COLOUR.sub("", data.decode(errors="replace")).replace(self.backend.key, "(key)")
        return "\n".join([line for line in text.splitlines() if line.strip()][-_TAIL_LINES:])


def address_of(backend: LaunchedBackend) -> tuple[str, int]:
    parts = urlsplit(backend.url)
    return parts.hostname or "", parts.port or 0


def is_free(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
        return True
    return False


def free_port(host: str, preferred: int | None, taken: Collection[int]) -> int:
    for port in filter(None, (preferred, *random.sample(_PORTS, 200))):
        if port not in taken and is_free(host, port):
            return port
    raise SetupError(
        f"No engine can listen on {host}: that is not an address of this machine, "
        f"or no port between {_PORTS[0]} and {_PORTS[-1]} is free."
    )
