"""`models`: which are loaded, and loading, pinning and unloading one."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import click
import msgspec

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import running_service
from llm_server.commands.tables import print_table
from llm_server.errors import SetupError

if TYPE_CHECKING:
    from llm_server.scheduler.devices import Action
    from llm_server.scheduler.models import EngineView, ModelsView, ModelView

POLL_SECONDS = 0.1

_wait_option = click.option("--wait/--no-wait", default=True, help="Until it is done.  [default: wait]")


@click.group()
def models() -> None:
    """Show, load, pin and unload models."""


@models.command("list")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@with_settings
def list_models(load: Load, as_json: bool) -> None:
    """Show each model's state, device, memory and load time, and why any has failed."""
    view = _read(load)
    if as_json:
        click.echo(msgspec.json.encode(view))
        return
    heading = ("MODEL", "STATE", "DEVICE", "MEMORY", "LOAD TIME", "LOADS", "RUNNING")
    print_table(heading, [row for model in view.models for row in _rows(model)])
    if view.devices:
        click.echo()
        rows = [
            (each.name, "up" if each.up else "not in use", f"{each.used_gb:.3g} of {each.memory_gb:.3g} GB")
            for each in view.devices
        ]
        print_table(("DEVICE", "STATE", "IN USE"), rows)
    for model in view.models:
        for error in dict.fromkeys(engine.error for engine in model.engines if engine.error):
            click.echo(f"\n{model.name}: {error}")


@models.command()
@click.argument("name")
@with_settings
def log(load: Load, name: str) -> None:
    """Show the end of the log of the model NAME, from whichever machine runs it."""
    model = next((each for each in _read(load).models if each.name == name), None)
    if not model:
        raise SetupError(f"The model {name!r} does not exist.")
    if not (logged := [engine for engine in model.engines if engine.log]):
        raise SetupError(f"{name} has no log: the gateway has not started its engine.")
    for engine in logged:
        click.echo(f"On {engine.device}:\n{engine.log}" if len(logged) > 1 else engine.log)


@models.command("load")
@click.argument("name")
@_wait_option
@with_settings
def load_model(load: Load, name: str, wait: bool) -> None:
    """Load the model NAME now. Others make room for it, and may later take that room back."""
    _operate(load, name, "load", _has_loaded if wait else None)


@models.command()
@click.argument("name")
@_wait_option
@with_settings
def pin(load: Load, name: str, wait: bool) -> None:
    """Load the model NAME, and keep it loaded whatever else is asked for."""
    _operate(load, name, "pin", _has_loaded if wait else None)


@models.command()
@click.argument("name")
@with_settings
def unpin(load: Load, name: str) -> None:
    """Let the model NAME leave again, when it is idle or its room is needed."""
    _operate(load, name, "unpin", None)


@models.command()
@click.argument("name")
@_wait_option
@with_settings
def unload(load: Load, name: str, wait: bool) -> None:
    """Unpin and unload the model NAME. Its replies are paused or finished; a request loads it again."""
    _operate(load, name, "unload", _has_unloaded if wait else None)


def _read(load: Load) -> "ModelsView":
    from llm_server.scheduler.models import models_view

    with running_service(load()) as (store, config):
        return models_view(store, config)


def _rows(model: "ModelView") -> list[tuple[object, ...]]:
    def row(engine: "EngineView") -> tuple[object, ...]:
        state = f"{engine.state}, pinned" if engine.pinned else engine.state
        memory = f"{engine.memory_gb:.3g} GB" if engine.memory_gb else "-"
        seconds = f"{engine.load_seconds:.1f} s" if engine.load_seconds else "-"
        loads = "-" if engine.loads is None else engine.loads
        return model.name, state, engine.device or "-", memory, seconds, loads, engine.running

    return [*map(row, model.engines)] or [(model.name, model.state, "-", "-", "-", "-", 0)]


def _operate(
    load: Load, name: str, action: "Action", is_done: Callable[["ModelView", "ModelView"], bool] | None
) -> None:
    """`is_done` gets the model as it was before, and as it is."""
    from llm_server.scheduler.models import models_view, operate
    from llm_server.usage import audit

    with running_service(load()) as (store, config):

        def read() -> "dict[str, ModelView]":
            return {each.name: each for each in models_view(store, config).models}

        before = read()
        operate(store, config, name, action)
        audit.record(store, audit.COMMAND_LINE, "", f"{action}_model", name)
        while is_done and not is_done(before[name], read()[name]):
            time.sleep(POLL_SECONDS)
        now = read()[name]
    click.echo(f"{name} is {now.state}{', and pinned' if now.pinned else ''}.", err=True)


def _has_loaded(before: "ModelView", now: "ModelView") -> bool:
    """Raises if it has failed. It may have come and gone again between two looks, so those go by counts."""
    pairs = list(zip(before.engines, now.engines, strict=True))
    if now.state == "loaded" or any(old.loaded_at != new.loaded_at for old, new in pairs):
        return True
    for old, new in pairs:
        if (new.state == "failed" and new.loads != old.loads) or now.state in ("down", "blocked", "drained"):
            raise SetupError(f"{now.name} could not be loaded. {new.error or f'It is {now.state}.'}")
    return False


def _has_unloaded(before: "ModelView", now: "ModelView") -> bool:
    return all(engine.state != "unloading" for engine in now.engines)
