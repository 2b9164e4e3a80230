"""What the benchmarks run: the simulated engine, this gateway as users run it, and its peers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import requests

from llm_server.accounts.keys import Accounts
from llm_server.config import load_config
from llm_server.store.connection import Store, connect
from tests.support.gateway import merged
from tests.support.parts import Part, answers, free_port

ENVIRONMENTS = Path(__file__).parent.parent / ".bench"
PEERS = {"litellm": "litellm[proxy]", "vllm-router": "vllm-router"}
# Every limit is counted on every request, and none is reached.
TIER = {
    "requests_per_minute": 10**7,
    "tokens_per_minute": 10**10,
    "tokens_per_day": 10**12,
    "max_running": 1000,
    "max_waiting": 20_000,
    "max_output_tokens": 4096,
}


@dataclass
class System:
    url: str
    pid: int = 0
    store: Store | None = None
    probe: str = "/healthz"  # its route that says only that the process is alive

    def keys(self, count: int, tier: str = "default") -> list[str]:
        """Each of an account of its own, where the system has accounts."""
        if not self.store:
            return ["sk-benchmark"] * count
        accounts = Accounts(self.store)
        return [accounts.create(os.urandom(6).hex(), tier=tier)[0] for _ in range(count)]

    def processes(self) -> list[psutil.Process]:
        return [root := psutil.Process(self.pid), *root.children(recursive=True)] if self.pid else []

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def megabytes(self) -> float:
        """Resident memory, in which a page that several processes share counts for each of them."""
        return sum(process.memory_info().rss for process in self.processes()) / 1e6

    def proportional_megabytes(self) -> float:
        """Resident memory, in which a shared page is split among those that share it (PSS)."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 1e6


@contextmanager
def started(
    command: Sequence[object], port: int, probe: str, env: dict[str, str] | None = None
) -> Iterator[System]:
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory() as folder,
        Part(command, Path(folder, "log"), url, lambda: answers(url + probe), env, folder) as part,
    ):
        yield System(url, part.pid)


@contextmanager
def simulated_engine() -> Iterator[System]:
    port = free_port()
    script = Path(__file__).with_name("simulated_engine.py")
    with started([sys.executable, "-P", script, port], port, "/health") as engine:
        yield System(engine.url)  # its own cost is no gateway's


@contextmanager
def simulated_vllm(**settings: Any) -> Iterator[System]:
    port, env = free_port(), {"PYTHONPATH": str(Path(__file__).parent.parent)}
    with started([sys.executable, "-m", "benchmarks.simulated_vllm", port], port, "/health", env) as engine:
        set_engine(engine, **settings)
        yield engine


def set_engine(engine: System, **settings: Any) -> None:
    requests.post(f"{engine.url}/settings", json=settings, timeout=10).raise_for_status()


def ours(
    engine_url: str, slots: int, kind: str = "openai", **settings: Any
) -> AbstractContextManager[System]:
    backend = {"url": engine_url, "kind": kind, "slots": slots, "context": 8192}
    return serving(**merged({"models": {"chat": {"backends": [backend]}}}, settings))


@contextmanager
def serving(**settings: Any) -> Iterator[System]:
    """`llm-server serve`: supervisor, gunicorn, a worker, and the embedded Redis, append-only file on."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        usual = {
            "server": {"port": port, "data_dir": folder, "tiktoken": False, "drain_seconds": 1},
            "tiers": {"default": TIER},
        }
        file = Path(folder, "config.json")
        file.write_text(json.dumps(merged(usual, settings)))
        with started(
            [sys.executable, "-m", "llm_server", "serve", "--config", file], port, "/readyz"
        ) as system:
            system.store = connect(load_config(file).server)
            yield system
            system.store.close()


@contextmanager
def litellm(engine_url: str, processes: int) -> Iterator[System]:
    """With a master key alone: its keys, limits and spend tracking need Postgres, and would cost it more."""
    port = free_port()
    target = {"model": "openai/chat", "api_base": f"{engine_url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "chat", "litellm_params": target}],
        "general_settings": {"master_key": "sk-benchmark"},
        "litellm_settings": {"telemetry": False},
    }
    offline = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
        "AUTOROUTER_PRESETS",
    )
    env = {f"LITELLM_LOCAL_{name}": "True" for name in offline}
    env |= {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION", "HF_HUB_OFFLINE": "1"}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(config, file)
        file.flush()
        command = [installed("litellm"), "--config", file.name, "--host", "127.0.0.1", "--port", port]
        command += ["--num_workers", processes, "--telemetry", "False"]
        with started(command, port, "/health/liveliness", env) as system:
            system.probe = "/health/liveliness"
            yield system


@contextmanager
def vllm_router(*engine_urls: str, policy: str = "round_robin") -> Iterator[System]:
    """One process, whose threads use every core."""
    port = free_port()
    command = [installed("vllm-router"), "--worker-urls", *engine_urls, "--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "error"]
    with started([*command, "--policy", policy], port, "/health") as system:
        system.probe = "/liveness"
        yield system


def installed(peer: str) -> Path:
    """A peer's program, from PyPI, in an environment of its own."""
    folder = ENVIRONMENTS / peer
    if not (folder / "bin" / peer).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", PEERS[peer]], check=True)
    return folder / "bin" / peer


def version_of(peer: str) -> str:
    script = f"import importlib.metadata as m; print(m.version({peer!r}))"
    return subprocess.check_output([installed(peer).with_name("python"), "-c", script], text=True).strip()
