"""`check`: try the settings, Redis and each backend, and say what is wrong."""

import os
from collections.abc import Iterator
from typing import Any, Literal

import click

from llm_server.commands.model_flags import ModelFlags, with_model_flags
from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store, redis_place, require_fit
from llm_server.config import BackendConfig, Config, ServerConfig
from llm_server.errors import EngineError, GatewayError, SetupError

Finding = tuple[Literal["ok", "warning", "FAILED"], str]


@click.command()
@with_model_flags
@with_settings
def check(load: Load, **flags: Any) -> None:
    """Test the settings, Redis and each backend. The exit status is 1 if any fails."""
    given = load()
    config = ModelFlags(**flags).apply(as_served(given))
    failed = False
    for verdict, text in _findings(config, given):
        click.echo(f"{verdict:8} {text}")
        failed |= verdict == "FAILED"
    raise SystemExit(failed)


def _findings(config: Config, given: Config) -> Iterator[Finding]:
    yield "ok", f"Settings: models {', '.join(config.models)}; tiers {', '.join(config.tiers)}"
    try:
        yield from _redis(config.server)
    except SetupError as error:
        yield "FAILED", str(error)
    for name, model in config.models.items():
        # A running serve has turned a source into a backend, but a reload would load the file's again.
        if source := model.source or given.models.get(name, model).source:
            yield _source(name, source)
        for backend in model.backends:
            yield from _backend(f"{name} at {backend.url}", backend)


def _redis(server: ServerConfig) -> Iterator[Finding]:
    from llm_server.store.status import check_room

    with open_store(server) as store:
        info = store.redis.info()
        require_fit(info)
        check_room(store)
    name = (
        f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"version {info['redis_version']}"
    )
    yield "ok", f"Redis at {redis_place(server)}: {name}"
    # INFO and not CONFIG GET, which hosted services forbid.
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield "warning", f"Redis evicts keys when full ({policy}). Set maxmemory-policy noeviction."
    if not info.get("aof_enabled"):
        yield (
            "warning",
            "Redis does not persist each change: a crash loses keys and usage. Set appendonly yes.",
        )


def _source(name: str, source: str) -> Finding:
    from llm_server.embedded.sources import find_model

    try:
        files = find_model(source)
    except SetupError as error:
        return "FAILED", f"{name}: {error}"
    if files is None:
        return "warning", f"{name}: not tested, since serve has yet to download {source}"
    return "ok", f"{name}: {files.weights[0]} is a GGUF file"


def _backend(label: str, backend: BackendConfig) -> Iterator[Finding]:
    from llm_server.backends import discover

    try:
        engine, info = discover(backend)
    except GatewayError as error:
        yield "FAILED", f"{label}: {error.detail if isinstance(error, EngineError) else error.message}"
        return
    engine.close()
    yield "ok", f"{label}: {info.kind}, {info.slots} slots of {info.context} tokens"
    for assumption in engine.assumptions.values():
        yield "warning", f"{label}: {assumption}"
    if backend.state_dir and not os.access(backend.state_dir, os.R_OK | os.W_OK):
        yield "warning", f"{label}: state_dir {backend.state_dir} cannot be read and written here"
