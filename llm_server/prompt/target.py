"""A prompt's target: a model's settings, and the capabilities that all of its engines share."""

import functools
from collections.abc import Sequence

from msgspec import Struct

from llm_server.config import ModelConfig
from llm_server.errors import GatewayError
from llm_server.generation import EngineInfo
from llm_server.prompt.escaping import Escaper


class Target(Struct, frozen=True):
    context: int
    narrowed: bool  # the operator set a context below the engines' own, so they will not stop at it
    stops_at_context: bool
    instruct: bool
    lacks_template: bool  # the operator asked for the chat template, and an engine has none
    native_tools: bool
    sees_images: bool  # on some engine: a request with images waits for that one
    template_tokens: int
    system_prompt: str
    escaper: Escaper
    control_tokens: frozenset[str]
    infills: bool


@functools.lru_cache(maxsize=256)
def _escaper(control_tokens: frozenset[str]) -> Escaper:
    return Escaper(control_tokens)


class _IdentityKey:
    """A cache key that compares by identity: hashing thousands of control tokens costs more than a prompt."""

    __slots__ = ("engines", "ids", "model")

    def __init__(self, model: ModelConfig, engines: Sequence[EngineInfo]) -> None:
        self.model, self.engines = model, tuple(engines)
        self.ids = (id(model), *map(id, engines))

    def __hash__(self) -> int:
        return hash(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.ids == other.ids


def target_of(model: ModelConfig, engines: Sequence[EngineInfo]) -> Target:
    return _target(_IdentityKey(model, engines))


@functools.lru_cache(maxsize=1024)
def _target(key: _IdentityKey) -> Target:
    model, engines = key.model, key.engines
    if not engines:
        raise GatewayError(503, "engine_unavailable", "No engine of this model has answered yet.")
    contexts = [engine.context for engine in engines]
    context = min(model.context, max(contexts)) if model.context else min(contexts)
    templates = all(engine.has_template for engine in engines)
    instruct = model.prompt_format == "instruct" or not templates
    control_tokens = frozenset(model.control_tokens).union(*[engine.control_tokens for engine in engines])
    return Target(
        context=context,
        narrowed=context < min(contexts),
        stops_at_context=context >= min(contexts) and all(engine.stops_at_context for engine in engines),
        instruct=instruct,
        lacks_template=model.prompt_format == "chat_template" and not templates,
        native_tools=not instruct and all(engine.has_tools for engine in engines),
        sees_images=not instruct and any(engine.has_images for engine in engines),
        template_tokens=max(engine.template_tokens for engine in engines),
        system_prompt=model.system_prompt,
        escaper=_escaper(control_tokens),
        control_tokens=control_tokens,
        infills=all(engine.infills for engine in engines),
    )
