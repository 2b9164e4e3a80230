"""How the rest of the service finds the engines that a launcher starts: through Redis, not the settings."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llm_server.backends.endpoint import LaunchedBackend
from llm_server.config import Config, ModelTask
from llm_server.store.connection import Store


class Listed(Struct, frozen=True):
    backend: str
    task: ModelTask | None = None  # as its file tells


class Listing(Struct, frozen=True):
    """What can be loaded on one device. It holds no command, so nothing in Redis can start a program."""

    launcher: str
    device: str
    backends: tuple[LaunchedBackend, ...]  # during a reload, also those that no model has yet
    models: dict[str, Listed]


decode_listing = msgspec.json.Decoder(Listing).decode


def read_listings(store: Store) -> list[Listing]:
    return [decode_listing(each) for _, each in sorted(store.redis.hgetall(store.names.listings).items())]


def with_listings(config: Config, listings: Iterable[Listing]) -> Config:
    """The settings, with backends in place of each `source` and `command`: one for each device."""
    launched = {name: model for name, model in config.models.items() if model.is_launched}
    if not launched:
        return config
    models = {
        name: replace(model, source="", command=(), devices=(), memory_gb=None, idle_seconds=None)
        for name, model in launched.items()
    }
    for listing in listings:
        if config.devices and listing.device not in config.devices:
            continue  # its machine has been taken out of the settings
        backends = {backend.id: backend for backend in listing.backends}
        for name in models.keys() & listing.models.keys():
            model, listed = models[name], listing.models[name]
            found = (*model.backends, backends[listed.backend])
            models[name] = replace(model, backends=found, task=model.task or listed.task)
    return replace(config, models=config.models | models)
