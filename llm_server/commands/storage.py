"""How a command reaches the same Redis and engines as the server."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llm_server.config import Config, ServerConfig
from llm_server.errors import SetupError

if TYPE_CHECKING:
    from llm_server.store.connection import Store

OLDEST_REDIS = 7


def as_served(config: Config) -> Config:
    """Fill in what only a `serve` on this data folder knows: its flags, and where its engines listen."""
    from llm_server.embedded.data_folder import DataFolder
    from llm_server.embedded.engines import KEY_VARIABLE

    folder = DataFolder(config.server)
    served = folder.running_config()
    if not served or config.server.redis_url not in ("", served.server.redis_url):
        return config
    if config.server.redis_prefix not in (ServerConfig().redis_prefix, served.server.redis_prefix):
        return config
    os.environ[KEY_VARIABLE] = folder.engine_key.read_text()
    # A model that names its backends stays as given, so that `check` can test a file before a reload.
    models = {
        name: model if model.backends else served.models.get(name, model)
        for name, model in (config.models or served.models).items()
    }
    return replace(config, server=served.server, models=models, tiers=served.tiers | config.tiers)


@contextmanager
def open_store(server: ServerConfig) -> Iterator["Store"]:
    """Starts the embedded Redis for the moment if it must. Any failure of Redis becomes one clear line."""
    from llm_server.embedded.local_redis import borrowed_redis
    from llm_server.store.connection import StoreError, connect

    with ExitStack() as stack:
        if not server.redis_url:
            stack.enter_context(borrowed_redis(server))
        store = connect(server)
        stack.callback(store.close)
        try:
            try:
                store.redis.ping()
            except (TypeError, ValueError) as error:  # redis-py checks a URL's options only as it connects
                raise SetupError(f"redis_url has an option that cannot be used: {error}") from None
            yield store
        except StoreError as error:
            raise SetupError(f"Redis at {redis_place(server)}: {error}") from None


def require_fit(info: Mapping[str, Any]) -> None:
    """Refuse, by its INFO, a Redis on which every request would fail."""
    if int(str(info["redis_version"]).partition(".")[0]) < OLDEST_REDIS:
        raise SetupError(f"Redis is version {info['redis_version']}, and {OLDEST_REDIS} or newer is needed.")
    if info.get("cluster_enabled"):
        raise SetupError("Redis is in cluster mode, which is not supported.")
    if info.get("role") != "master":
        raise SetupError("Redis is a replica: give the address of its primary.")


def redis_place(server: ServerConfig) -> str:
    """Without the login and the options, either of which can hold a password."""
    return re.sub(r"//[^?]*@", "//", server.redis_url).partition("?")[0] or str(server.socket_path)
