"""The flags that every command shares, and how they become settings."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import click
import msgspec

from llm_server.config import Config, ServerConfig, load_config

Load = Callable[[], Config]

log = logging.getLogger("llm_server")

_SERVER_FLAGS = ("host", "port", "data_dir", "redis_url")
_NEED_RESTART = (
    *_SERVER_FLAGS,
    "files_dir",
    "redis_prefix",
    "web_processes",
    "max_connections",
    "drain_seconds",
    "log_level",
)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add --config, --data-dir and --redis-url. The command gets `load`, which reads the settings afresh."""

    @click.option("--config", metavar="FILE", help="Settings, in TOML.")
    @click.option("--data-dir", metavar="DIR", help="The folder for keys, usage, files and saved prompts.")
    @click.option("--redis-url", metavar="URL", help="Use this Redis instead of the embedded one.")
    @functools.wraps(command)
    def run(config: str | None, **options: Any) -> None:
        flags = {name: options.pop(name, None) for name in _SERVER_FLAGS}
        command(load=lambda: load_config(config, flags), **options)

    return run


def with_address(command: Callable[..., None]) -> Callable[..., None]:
    host = click.option("--host", metavar="HOST", help="The address to listen on.  [default: 127.0.0.1]")
    port = click.option("--port", type=int, metavar="PORT", help="0 takes any free port.  [default: 8000]")
    return host(port(command))


def reloader(load: Load, server: ServerConfig) -> Load:
    """Like `load`, but settings that need a restart keep their values from `server`."""

    def reload() -> Config:
        new = load()
        kept = {name: getattr(server, name) for name in _NEED_RESTART}
        for name, value in kept.items():
            if getattr(new.server, name) != value:
                log.warning("server.%s has changed, and takes effect only after a restart", name)
        return msgspec.structs.replace(new, server=msgspec.structs.replace(new.server, **kept))

    return reload
