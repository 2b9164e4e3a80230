"""How a command reaches the same Redis and engines as the server."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llm_server.config import AuthConfig, Config, ServerConfig
from llm_server.errors import SetupError

if TYPE_CHECKING:
    from llm_server.store.connection import Store

OLDEST_REDIS = 7


def as_served(config: Config) -> Config:
    """Add the settings of a `serve` that runs on this data folder: its flags, models and devices."""
    from llm_server.embedded.data_folder import DataFolder

    folder = DataFolder(config.server)
    served = folder.running_config()
    if not served or config.server.redis_url not in ("", served.server.redis_url):
        return config
    if config.server.redis_prefix not in (ServerConfig().redis_prefix, served.server.redis_prefix):
        return config
    # A model that names its backends stays as given, so that `check` can test a file before a reload.
    models = {
        name: model if model.backends else served.models.get(name, model)
        for name, model in (config.models or served.models).items()
    }
    auth = served.auth if config.auth == AuthConfig() else config.auth
    tiers, devices = served.tiers | config.tiers, served.devices | config.devices
    return replace(config, server=served.server, auth=auth, devices=devices, models=models, tiers=tiers)


@contextmanager
def open_store(server: ServerConfig) -> Iterator["Store"]:
    """Connect to Redis, starting the embedded one if needed. A Redis error becomes a SetupError."""
    from llm_server.embedded.local_redis import borrowed_redis
    from llm_server.store.connection import StoreError, cannot_persist, connect

    with ExitStack() as stack:
        if not server.redis_url:
            stack.enter_context(borrowed_redis(server))
        store = connect(server)
        stack.callback(store.close)
        try:
            try:
                store.redis.time()  # not PING, which fails on a full disk, where reading still works
            except (TypeError, ValueError) as error:  # redis-py checks a URL's options only as it connects
                raise SetupError(f"redis_url has an option that cannot be used: {error}") from None
            # Redis acknowledges the first change that its disk has no room for, and loses it when it stops.
            was_saving = not server.redis_url and _is_saving(store)
            yield store
            if was_saving and not _is_saving(store):
                raise SetupError(f"{_disk_failure(server)} What this command changed may be lost.")
        except StoreError as error:
            if cannot_persist(error):
                said = str(error).partition("MISCONF ")[2]
                raise SetupError(f"{_disk_failure(server)} It says: {said}") from None
            raise SetupError(f"Redis at {redis_address(server)}: {error}") from None


@contextmanager
def running_service(given: Config) -> Iterator[tuple["Store", Config]]:
    """For a command that needs the server to run: its Redis, and its settings with their engines."""
    from llm_server.embedded.probes import redis_reply
    from llm_server.scheduler.listings import read_listings, with_listings

    config = as_served(given)
    if not config.server.redis_url and not redis_reply(config.server.socket_path):
        raise SetupError(f"llm-server is not serving from {config.server.data_dir}.")
    with open_store(config.server) as store:
        yield store, with_listings(config, read_listings(store))


def _is_saving(store: "Store") -> bool:
    return bool(store.redis.info("persistence")["aof_last_write_status"] == "ok")


def _disk_failure(server: ServerConfig) -> str:
    disk = "its disk" if server.redis_url else f"the disk of {server.data_dir}"
    return f"Redis at {redis_address(server)} cannot write to {disk}. Make room there, and try again."


def require_supported_redis(info: Mapping[str, Any]) -> None:
    """Refuse, by its INFO, a Redis on which every request would fail."""
    if int(str(info["redis_version"]).partition(".")[0]) < OLDEST_REDIS:
        raise SetupError(f"Redis is version {info['redis_version']}, and {OLDEST_REDIS} or newer is needed.")
    if info.get("cluster_enabled"):
        raise SetupError("Redis is in cluster mode, which is not supported.")
    if info.get("role") != "master":
        raise SetupError("Redis is a replica: give the address of its primary.")


def redis_address(server: ServerConfig) -> str:
    """Redis's address for messages, without the login and the options, which can hold a password."""
    return re.sub(r"//[^?]*@", "//", server.redis_url).partition("?")[0] or str(server.socket_path)
