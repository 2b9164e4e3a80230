"""One adapter for each kind of engine, behind one contract."""

from llm_server.backends.contract import Backend
from llm_server.backends.lightllm import LightLlm
from llm_server.backends.llama_cpp import LlamaCpp
from llm_server.backends.ollama import Ollama
from llm_server.backends.openai import OpenAI
from llm_server.backends.vllm import Vllm
from llm_server.config import BackendConfig
from llm_server.generation import EngineInfo

__all__ = ["Backend", "connect", "discover"]

# In the order of asking: nearly every engine also passes for an OpenAI server.
_ADAPTERS: tuple[type[Backend], ...] = (LlamaCpp, Vllm, Ollama, LightLlm, OpenAI)


def connect(config: BackendConfig, kind: str) -> Backend:
    """The adapter for an engine whose kind is known. No I/O."""
    return {adapter.kind: adapter for adapter in _ADAPTERS}[kind](config)


def discover(config: BackendConfig) -> tuple[Backend, EngineInfo]:
    """Find the engine's kind, unless the config gives it, and probe it."""
    if config.kind != "auto":
        backend = connect(config, config.kind)
    else:
        backend = next(filter(lambda each: each.recognises(), (adapter(config) for adapter in _ADAPTERS)))
    return backend, backend.probe()
