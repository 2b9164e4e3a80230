"""Tries a newly built llama-server, so that `serve` never gets one that crashes or computes nonsense."""

import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

import requests

from llm_server.config import ModelConfig
from llm_server.embedded.engines import engine_options
from llm_server.embedded.probes import http_get
from llm_server.embedded.processes import Child
from llm_server.embedded.sources import ModelFiles
from llm_server.errors import SetupError

QUESTION, ANSWER = "What is the capital of France?", "Paris"
_TIMEOUT_SECONDS = 300


def require_right_answer(program: Path, starter: Path, log: Path) -> None:
    """Start `program` with the options that `serve` gives it, and ask the starter model what it knows."""
    model = ModelConfig(source=str(starter), slots=1, context=512, threads=min(2, os.cpu_count() or 1))
    key, port = secrets.token_urlsafe(24), _free_port()
    command = [str(program), *engine_options(model, ModelFiles((str(starter),)))]
    command += ["--host", "127.0.0.1", "--port", str(port), "--slot-save-path", str(log.parent)]
    with log.open("wb") as file:
        env = os.environ | {"LLAMA_API_KEY": key}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)
    try:
        reply = _ask(process, port, key)
    except (requests.RequestException, LookupError) as error:
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:
            raise SetupError(f"The new engine did not answer: {error}. Its log is {log}.") from None
        raise SetupError(Child("The new engine", command, log, process=process).exit_report()) from None
    finally:
        process.kill()
        process.wait()
    if ANSWER not in str(reply):
        raise SetupError(f"The new engine computes wrongly. Asked {QUESTION!r}, it said {reply!r}.")


def _ask(process: subprocess.Popen[bytes], port: int, key: str) -> object:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if http_get(("127.0.0.1", port), "/health"):
            break
        time.sleep(0.05)
    with requests.Session() as session:
        session.trust_env = False  # no proxy for loopback
        response = session.post(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json={"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12},
            headers={"Authorization": f"Bearer {key}"},
            timeout=_TIMEOUT_SECONDS,
        )
    response.raise_for_status()
    return response.json()["choices"][0]["message"]["content"]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
