"""The tokens a second that the embedded engine writes, beside Ollama on the same file.

    python -m benchmarks.engine_speed [--model FILE.gguf] [--runs 8] [--threads 2] [--default]

Run `llm-server engine build` first. The engine runs under `llm-server serve` with its default flags, and is
asked through the gateway; Ollama is asked directly. --default adds conda-forge's build, also under `serve`,
with the f32 cache that it is given and with llama-server's own f16.
Each reads a prompt once, and then they take turns to write short replies to it.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import requests

from benchmarks.caches_loads import prose
from benchmarks.load import with_spread
from benchmarks.systems import TIER, System
from benchmarks.tables import show
from llm_server.embedded import downloads
from llm_server.embedded.programs import built_folder
from tests.support.parts import Part, answers, free_port, program, starter_gguf
from tests.support.serving import Serve

PROMPT_TOKENS = (50, 2000)
REPLY_TOKENS = 32
CONTEXT = 4096


class Engine(NamedTuple):
    system: System
    stream: Callable[[str], Iterator[str]]  # a prompt -> the text of each token


def lines_of(url: str, body: dict[str, object], key: str = "") -> Iterator[bytes]:
    headers = {"Authorization": f"Bearer {key}", "Cache-Control": "no-store"}
    with requests.post(url, json=body, headers=headers, stream=True, timeout=1800) as response:
        assert response.ok, response.text
        yield from response.iter_lines(chunk_size=None)


@contextmanager
def served(llama_server: Path, options: argparse.Namespace, *engine_args: str) -> Iterator[Engine]:
    def stream(prompt: str) -> Iterator[str]:
        body = {
            "model": "chat",
            "prompt": prompt,
            "max_tokens": REPLY_TOKENS,
            "stream": True,
            "temperature": 0,
        }
        for line in lines_of(f"{serve.url}/v1/completions", body, serve.key):
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0]["text"]

    with tempfile.TemporaryDirectory() as folder:
        model = {"source": str(options.model), "threads": options.threads, "engine_args": engine_args}
        settings = {"server": {"tiktoken": False}, "models": {"chat": model}, "tiers": {"default": TIER}}
        Path(folder, "config.json").write_text(json.dumps(settings))
        path = f"{llama_server.parent}{os.pathsep}{os.environ['PATH']}"
        with Serve(folder, "--config", Path(folder, "config.json"), env={"PATH": path}) as serve:
            yield Engine(System(serve.url, serve.pid), stream)


@contextmanager
def ollama(options: argparse.Namespace) -> Iterator[Engine]:
    def stream(prompt: str) -> Iterator[str]:
        settings = {"num_predict": REPLY_TOKENS, "num_thread": options.threads, "temperature": 0}
        settings |= {"repeat_penalty": 1}  # as llama-server has it
        body = {"model": "chat", "prompt": prompt, "raw": True, "options": settings, "keep_alive": -1}
        for line in lines_of(f"{url}/api/generate", body):
            yield json.loads(line)["response"]

    url = f"http://127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        env = {"HOME": folder, "OLLAMA_MODELS": f"{folder}/models", "OLLAMA_HOST": url}
        env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
        Path(folder, "Modelfile").write_text(f"FROM {options.model}\n")
        with Part([program("ollama"), "serve"], Path(folder, "log"), url, partial(answers, url), env) as part:
            create = [program("ollama"), "create", "chat"]
            subprocess.run(create, cwd=folder, env=os.environ | env, check=True, capture_output=True)
            yield Engine(System(url, part.pid), stream)


def measure(engine: Engine, prompt: str) -> dict[str, float]:
    cpu, started = engine.system.cpu_seconds(), time.perf_counter()
    times = [time.perf_counter() for text in engine.stream(prompt) if text]
    cpu = engine.system.cpu_seconds() - cpu
    assert len(times) > REPLY_TOKENS / 2, f"The reply ended after {len(times)} tokens."
    speed = (len(times) - 1) / (times[-1] - times[0])
    return {"first": times[0] - started, "speed": speed, "per_cpu": len(times) / cpu, "cpu": cpu}


def compare(engines: dict[str, Engine], tokens: int, runs: int) -> None:
    prompt = f"{prose(random.Random(tokens), tokens - 10)}\n1, 2, 3,"  # a model goes on counting
    cold = {name: measure(engine, prompt) for name, engine in engines.items()}
    results = defaultdict(list)
    for run in range(1, runs + 1):
        for name in list(engines)[:: 1 if run % 2 else -1]:
            results[name].append(measure(engines[name], prompt))

    def row(figure: str, over_ollama: bool = False) -> list[str]:
        peer = [each[figure] if over_ollama else 1 for each in results["Ollama"]]
        columns = [zip(results[name], peer, strict=True) for name in engines]
        return [with_spread([each[figure] / by for each, by in column]) for column in columns]

    rows = {
        "Tokens a second": row("speed"),
        "The same, over Ollama's in that turn": row("speed", over_ollama=True),
        "Tokens a CPU second, of all its processes": row("per_cpu"),
        "The same, over Ollama's": row("per_cpu", over_ollama=True),
        "First token of the first reply, s": [f"{each['first']:.1f}" for each in cold.values()],
        "CPU for the first reply, s": [f"{each['cpu']:.1f}" for each in cold.values()],
    }
    show(f"After {tokens:,} tokens: median (least to most)", list(engines), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=lambda path: Path(path).absolute())
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--default", action="store_true")
    options = parser.parse_args()
    options.model = options.model or starter_gguf()
    if not (built := built_folder() / "llama-server").exists():
        parser.error("Run `llm-server engine build` first.")
    systems = {"Built": served(built, options), "Ollama": ollama(options)}
    if options.default:
        default = downloads.conda_program("llama-server")
        systems |= {"Default": served(default, options), "With f16": served(default, options, "-ctk", "f16")}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(system) for name, system in systems.items()}
        for tokens in PROMPT_TOKENS:
            compare(engines, tokens, options.runs)


if __name__ == "__main__":
    main()
