"""One adapter for each kind of engine, behind one contract."""

from contextlib import closing

from llm_server.backends import failures
from llm_server.backends.contract import Backend
from llm_server.backends.lightllm import LightLlm
from llm_server.backends.llama_cpp import LlamaCpp
from llm_server.backends.ollama import Ollama
from llm_server.backends.openai import OpenAI
from llm_server.backends.sglang import Sglang
from llm_server.backends.transformers import Transformers
from llm_server.backends.vllm import Vllm
from llm_server.config import BackendConfig
from llm_server.generation import EngineInfo

__all__ = ["Backend", "connect", "discover", "load", "unload"]

# Detection tries them in this order. OpenAI is last, since nearly every engine also speaks its API.
_ADAPTERS: tuple[type[Backend], ...] = (LlamaCpp, Vllm, Sglang, Ollama, LightLlm, Transformers, OpenAI)
# Servers with a /props like llama.cpp's, by the `owned_by` of their models. TabbyAPI would ignore llama.cpp's
# limits and grammars, and llama-swap loads whichever model a request names.
_LOOKALIKES = frozenset({"tabbyAPI", "llama-swap"})


def connect(config: BackendConfig, kind: str) -> Backend:
    """The adapter for an engine whose kind is known. No I/O."""
    return {adapter.kind: adapter for adapter in _ADAPTERS}[kind](config)


def discover(config: BackendConfig) -> tuple[Backend, EngineInfo]:
    """Find the engine's kind, unless the config gives it, and probe it."""
    backend = _adapter(config)
    return backend, backend.probe()


def load(config: BackendConfig) -> None:
    with closing(_adapter(config)) as backend:
        backend.load()


def unload(config: BackendConfig) -> None:
    with closing(_adapter(config)) as backend:
        backend.unload()


def _adapter(config: BackendConfig) -> Backend:
    if config.down_reason:
        raise failures.unreachable(config.down_reason)
    return _detect(config) if config.kind == "auto" else connect(config, config.kind)


def _detect(config: BackendConfig) -> Backend:
    """Raises if the server fails meanwhile: only an answer tells what it is. No request names a model."""
    generic = OpenAI(config)
    if generic.owners() & _LOOKALIKES:
        return generic
    generic.close()
    return next(filter(lambda each: each.recognises(), (adapter(config) for adapter in _ADAPTERS)))
