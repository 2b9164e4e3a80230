"""Embedded llama-servers: one for each distinct model and set of options, on loopback, behind a key."""

import hashlib
import logging
import os
import random
import secrets
import shutil
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from llm_server.config import BackendConfig, Config, ModelConfig
from llm_server.embedded import downloads
from llm_server.embedded.data_folder import DataFolder, write_private
from llm_server.embedded.probes import http_get
from llm_server.embedded.processes import Part, Supervisor
from llm_server.embedded.sources import ModelFiles
from llm_server.errors import SetupError

log = logging.getLogger(__name__)

KEY_VARIABLE = "LLM_SERVER_EMBEDDED_ENGINE_KEY"
DEFAULT_SLOTS = 4
DEFAULT_CONTEXT = 4096
# Below the range from which systems take the ports of outgoing connections, so that it is free next time too.
_PORTS = range(20000, 32768)
_ID_LENGTH = 12
_ANY_ID = "[0-9a-f]" * _ID_LENGTH


def engine_options(model: ModelConfig, files: ModelFiles) -> list[str]:
    slots = model.slots or DEFAULT_SLOTS
    # Without -np the slots would share one context. Prompts are saved on disk, by the gateway, not in RAM.
    options = ["-m", files.weights[0], "-np", slots, "-c", slots * (model.context or DEFAULT_CONTEXT)]
    options += ["--cache-ram", 0, "--no-webui"]
    if files.projector:
        options += ["--mmproj", files.projector]
    if model.gpu_layers is not None:
        options += ["-ngl", 999 if model.gpu_layers < 0 else model.gpu_layers]
    if model.threads:
        options += ["-t", model.threads]
    if model.embeddings:
        options += ["--embeddings", "--pooling", "mean"]
    return [*map(str, options), *model.engine_args]


@dataclass(frozen=True)
class _Engine:
    part: Part
    port: int
    state_dir: Path


class Engines:
    def __init__(self, supervisor: Supervisor, folder: DataFolder) -> None:
        self.key = secrets.token_urlsafe(24)
        write_private(folder.engine_key, self.key.encode())
        self._supervisor = supervisor
        self._folder = folder
        self._running: dict[str, _Engine] = {}
        self._wanted: set[str] = set()

    def resolve(self, config: Config) -> Config:
        """Start the engines that `config` needs, and name them as backends. If one fails, nothing changes."""
        before = set(self._running)
        try:
            ids = {name: self._ensure(name, model) for name, model in config.models.items() if model.source}
        except SetupError:
            for id in self._running.keys() - before:
                self._supervisor.stop(self._running.pop(id).part)
            raise
        self._wanted = set(ids.values())
        write_private(
            self._folder.ports, msgspec.json.encode({i: self._running[i].port for i in self._wanted})
        )
        embedded = {
            name: replace(config.models[name], source="", backends=(self._backend(self._running[id]),))
            for name, id in ids.items()
        }
        return replace(config, models=config.models | embedded)

    def retire(self, seconds: float) -> None:
        """Stop the engines that the last `resolve` did not need, once they are idle or after `seconds`."""
        for id in self._running.keys() - self._wanted:
            engine = self._running.pop(id)
            engine.part.restarts = False
            self._await_idle(engine, seconds)
            self._supervisor.stop(engine.part)
            log.info("Stopped the old %s", engine.part.name)
        # No other engine could load their saved prompts, and nothing else would ever delete them.
        # Only our own names: the folder may also hold an outside engine's state_dir, or the user's files.
        for path in self._folder.states.glob(_ANY_ID):
            if path.name not in self._running:
                shutil.rmtree(path, ignore_errors=True)
        for path in self._folder.logs.glob(f"engine-{_ANY_ID}.log"):
            if path.stem.removeprefix("engine-") not in self._running:
                path.unlink()

    def _ensure(self, name: str, model: ModelConfig) -> str:
        files = downloads.model(model.source, self._supervisor.run)
        options = engine_options(model, files)
        # New weights under an old name are another engine.
        weights = os.stat(files.weights[0])
        identity = msgspec.json.encode([options, weights.st_size, weights.st_mtime_ns])
        id = hashlib.sha256(identity).hexdigest()[:_ID_LENGTH]
        if id not in self._running:
            self._start(name, id, options)
        return id

    def _start(self, name: str, id: str, options: list[str]) -> None:
        program = downloads.program("llama-server", self._supervisor.run)
        port = _free_port(self._last_port(id), [engine.port for engine in self._running.values()])
        state_dir = self._folder.states / id
        state_dir.mkdir(exist_ok=True)
        log_file = self._folder.logs / f"engine-{id}.log"
        part = Part(
            f"llama-server for {name}",
            [program, *options, "--host", "127.0.0.1", "--port", port, "--slot-save-path", state_dir],
            log_file,
            env=os.environ | {"LLAMA_API_KEY": self.key},
        )
        log.info("Loading %s (log: %s)", name, log_file)
        self._supervisor.start(part)
        self._running[id] = _Engine(part, port, state_dir)
        self._supervisor.await_ready(part, lambda: http_get(("127.0.0.1", port), "/health"))

    def _last_port(self, id: str) -> int | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._folder.ports.read_bytes(), type=dict[str, int]).get(id)
        return None

    def _backend(self, engine: _Engine) -> BackendConfig:
        url = f"http://127.0.0.1:{engine.port}"
        return BackendConfig(url, "llama.cpp", api_key_env=KEY_VARIABLE, state_dir=str(engine.state_dir))

    def _await_idle(self, engine: _Engine, seconds: float) -> None:
        # Idle for 4 s on end: the web server may take 3 s to switch, and a job pauses between two calls.
        idle_looks = 0

        def settled() -> bool:
            nonlocal idle_looks
            slots = http_get(("127.0.0.1", engine.port), "/slots", self.key)
            busy = slots is None or any(slot["is_processing"] for slot in msgspec.json.decode(slots))
            idle_looks = 0 if busy else idle_looks + 1
            return idle_looks >= 20 or not engine.part.running

        self._supervisor.wait(settled, seconds, interval=0.2)


def _free_port(preferred: int | None, taken: Collection[int]) -> int:
    for port in filter(None, (preferred, *random.sample(_PORTS, 200))):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            if port not in taken:
                return port
    raise SetupError(f"There is no free port for an engine between {_PORTS[0]} and {_PORTS[-1]}.")
