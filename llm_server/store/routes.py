"""Which backends serve which model, and which models are therefore in one fair queue."""

from msgspec import Struct

from llm_server.config import Config


class Route(Struct, frozen=True):
    pool: str  # the first by name of the models that share backends, directly or through others
    backends: tuple[str, ...]


def routes_of(config: Config) -> dict[str, Route]:
    backends = {
        name: tuple(dict.fromkeys(b.id for b in model.backends)) for name, model in config.models.items()
    }
    pools = {name: name for name in backends}
    for name, ids in backends.items():
        joined = {pools[other] for other in backends if other == name or set(ids) & set(backends[other])}
        pools = {each: min(joined) if pool in joined else pool for each, pool in pools.items()}
    return {name: Route(pools[name], ids) for name, ids in backends.items()}
