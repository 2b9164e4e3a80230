"""The engines that the contract is checked on. The real ones start once and serve every test here."""

import os
import subprocess

import pytest

from llm_server.backends import discover
from llm_server.config import BackendConfig
from tests.support.parts import Part, answers, free_port, llama_server, program, starter_gguf
from tests.support.scripted import ScriptedEngine

CONTEXT = 512
MODELFILE = '''FROM {gguf}
TEMPLATE """{{{{ range $i, $m := .Messages }}}}{{{{ if $i }}}}<|im_end|>
{{{{ end }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}{{{{ if and (eq (len (slice $.Messages $i)) 1) (ne .Role "assistant") }}}}<|im_end|>
<|im_start|>assistant
{{{{ end }}}}{{{{ end }}}}"""
PARAMETER num_thread 1
PARAMETER stop "<|im_end|>"
'''


@pytest.fixture(scope="session")
def real_llama(tmp_path_factory):
    args = ["--embeddings", "--pooling", "mean", "-ub", 64, "-b", 64]
    with llama_server(tmp_path_factory.mktemp("llama"), context=CONTEXT, args=args) as server:
        yield server


@pytest.fixture(scope="session")
def real_ollama(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    url, ollama = f"http://{address}", program("ollama")
    env = {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_MODELS": str(folder / "models")}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    with Part([ollama, "serve"], folder / "ollama.log", url, lambda: answers(url), env=env) as server:
        (folder / "Modelfile").write_text(MODELFILE.format(gguf=starter_gguf()))
        subprocess.run(
            [ollama, "create", "starter"], cwd=folder, env=os.environ | env, check=True, capture_output=True
        )
        yield server


@pytest.fixture
def scripted():
    """Starts a scripted engine and gives (engine, backend, info). `config` holds the backend's settings."""
    engines = []

    def start(kind="llama.cpp", config=None, **options):
        engine = ScriptedEngine(kind=kind, **options)
        engine.start()
        engines.append(engine)
        return engine, *discover(BackendConfig(engine.url, **(config or {})))

    yield start
    for engine in engines:
        engine.stop()
