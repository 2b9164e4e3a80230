"""Which backends serve which model, and which models are therefore in one fair queue."""

from msgspec import Struct

from llm_server.backends.endpoint import LaunchedBackend
from llm_server.config import Config, ModelConfig


class Route(Struct, frozen=True):
    pool: str  # the first by name of the models that compete, directly or through others
    backends: tuple[str, ...]


def routes_of(config: Config) -> dict[str, Route]:
    backends = {
        name: tuple(dict.fromkeys(b.id for b in model.backends)) for name, model in config.models.items()
    }
    shared = {name: (*backends[name], *_crowded_devices(model)) for name, model in config.models.items()}
    models_on: dict[str, list[str]] = {}
    for name, ids in shared.items():
        for id in ids:
            models_on.setdefault(id, []).append(name)
    pools: dict[str, str] = {}
    for first in sorted(backends):
        reached = [first]
        while reached:
            pools.setdefault(name := reached.pop(), first)
            reached += [other for id in shared[name] for other in models_on.pop(id, ())]
    return {name: Route(pools[name], ids) for name, ids in backends.items()}


def _crowded_devices(model: ModelConfig) -> list[str]:
    """Those of its devices on which models take turns."""
    launched = [b.device for b in model.backends if isinstance(b, LaunchedBackend) and b.takes_turns]
    return [f"device {name}" for name in (*launched, *model.devices)]
