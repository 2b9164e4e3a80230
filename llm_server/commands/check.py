"""`check`: try the settings, Redis and each backend, and say what is wrong."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import click

from llm_server.commands.model_flags import ModelFlags, with_model_flags
from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store, redis_address, require_supported_redis
from llm_server.config import BackendConfig, Config, OidcConfig, ServerConfig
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
    if config.auth.oidc:
        yield _provider(config.auth.oidc)
    served, phases = _with_engines(config)
    yield from _disks(served)
    for name, model in config.models.items():
        # A running `serve` has its own flags, so also check the source that the file gives.
        for source in dict.fromkeys(filter(None, (model.source, given.models.get(name, model).source))):
            yield _source(name, source)
        if model.command:
            yield _command(name, model.command[0])
        for backend in served.models[name].backends:
            phase, label = phases.get(backend.id, "loaded"), f"{name} at {backend.url}"
            if phase == "loaded":
                yield from _backend(label, backend)
            elif phase == "failed":
                yield "FAILED", f"{label}: it could not be loaded. `llm-server models list` has the cause"
            elif phase != "absent":  # even a probe could make an engine load it
                yield "ok", f"{label}: not loaded now, so not tested"


def _with_engines(config: Config) -> tuple[Config, dict[str, str]]:
    """The settings with the engines that launchers list, and the phase of each backend on a device."""
    from llm_server.scheduler.devices import read_residents
    from llm_server.scheduler.listings import read_listings, with_listings

    if any(model.is_launched or model.devices for model in config.models.values()):
        with suppress(SetupError), open_store(config.server) as store:
            if store.redis.zcount(store.names.launchers, store.redis.time()[0] * 1000, "+inf"):
                phases: dict[str, str] = {id: each.phase for id, each in read_residents(store).items()}
                return with_listings(config, read_listings(store)), phases
    return config, {}


def _command(name: str, program: str) -> Finding:
    if found := shutil.which(program):
        return "ok", f"{name}: its command runs {found}"
    return "warning", f"{name}: this machine has no program {program}"


def _redis(server: ServerConfig) -> Iterator[Finding]:
    from llm_server.backup.restoring import require_no_unfinished_restore
    from llm_server.store.memory import check_memory

    with open_store(server) as store:
        info = store.redis.info()
        require_supported_redis(info)
        check_memory(store)
        require_no_unfinished_restore(store)
    name = (
        f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"version {info['redis_version']}"
    )
    yield "ok", f"Redis at {redis_address(server)}: {name}"
    # INFO and not CONFIG GET, which hosted services forbid.
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield "warning", f"Redis evicts keys when full ({policy}). Set maxmemory-policy noeviction."
    if not info.get("aof_enabled"):
        yield (
            "warning",
            "Redis does not persist each change: a crash loses keys and usage. Set appendonly yes.",
        )


def _provider(oidc: OidcConfig) -> Finding:
    from llm_server.accounts.oidc import check_provider

    try:
        check_provider(oidc)
    except GatewayError as error:  # keys work without it, so it must not hold up a reload
        return "warning", f"Nobody can sign in at {oidc.issuer}: {error.detail or error.message}"
    return "ok", f"Sign-in provider at {oidc.issuer}"


def _disks(config: Config) -> Iterator[Finding]:
    from llm_server.store.free_space import DiskFull, require_room

    stopped = {config.server.files_path: "Uploads are refused and batches pause."}
    for backend in config.backends.values():
        if backend.state_dir:
            stopped[Path(backend.state_dir)] = "No prompts are saved."
    for folder, effect in stopped.items():
        try:
            require_room(folder, config.storage)
        except OSError as error:
            yield "warning", f"{error} {effect}" if isinstance(error, DiskFull) else str(error)


def _source(name: str, source: str) -> Finding:
    from llm_server.embedded.gguf_size import require_whole
    from llm_server.embedded.sources import find_model

    try:
        if files := find_model(source):
            for path in filter(None, (*files.weights, files.projector)):
                require_whole(path)
    except SetupError as error:
        return "FAILED", f"{name}: {error}"
    if files is None:
        return "warning", f"{name}: not tested, since serve has yet to download {source}"
    return "ok", f"{name}: {files.weights[0]} is a whole GGUF file"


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
