"""The flags with which `serve` and `check` name a model, and how they change the settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from llm_server.config import Config, ModelConfig, parse_config
from llm_server.errors import SetupError


@dataclass(frozen=True)
class ModelFlags:
    model: str | None = None
    models_dir: str | None = None
    backend: tuple[str, ...] = ()
    context: int | None = None
    slots: int | None = None
    gpu_layers: int | None = None

    def apply(self, config: Config) -> Config:
        from llm_server.embedded import sources, starter

        models = config.models
        if len(models) > 1 and (self.model or self.backend):
            raise SetupError("The config file has several models, so --model and --backend are ambiguous.")
        if self.backend and self.model and os.path.isfile(self.model):
            raise SetupError("Give either a GGUF file with --model or a running engine with --backend.")
        if self.backend and self.gpu_layers is not None:
            raise SetupError("--gpu-layers is for an embedded engine, not for --backend.")
        if self.models_dir and (self.model or self.backend):
            raise SetupError("Give either --models-dir, or --model and --backend.")
        if self.models_dir:
            taken = {alias for name, model in models.items() for alias in (name, *model.aliases)}
            found = sources.models_in(self.models_dir)
            models = models | {
                n: ModelConfig(source=s, preload=False) for n, s in found.items() if n not in taken
            }
        if not models:
            name = sources.model_name(self.model or ("default" if self.backend else starter.REPOSITORY))
            models = {name: ModelConfig(aliases=("*",))}
        if len(models) == 1 and not any(model.is_launched or model.backends for model in models.values()):
            models = {name: replace(model, source=starter.REPOSITORY) for name, model in models.items()}
        # Convert to plain values and parse again, so that the flags are validated exactly as the file is.
        raw = msgspec.to_builtins(config)
        raw["models"] = {name: self._overlay(name, model) for name, model in models.items()}
        return parse_config(raw, "flags")

    def _overlay(self, name: str, model: ModelConfig) -> dict[str, Any]:
        raw: dict[str, Any] = msgspec.to_builtins(model)
        if self.backend:
            raw |= {
                "source": "",
                "command": [],
                "backends": [{"url": url, "model": self.model or ""} for url in self.backend],
            }
        elif self.model:
            raw |= {"source": self.model, "command": [], "backends": []}
        if not (raw["source"] or raw["command"] or raw["backends"]):
            raise SetupError(f"models.{name} needs a source or backends, or a command.")
        sizes = {key: value for key in ("context", "slots") if (value := getattr(self, key)) is not None}
        for engine in raw["backends"] or [raw]:
            engine.update(sizes)
        return raw if self.gpu_layers is None else raw | {"gpu_layers": self.gpu_layers}


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    source = "A GGUF file, or owner/repo[:file or quantisation]. With --backend, the model's name there."
    options = [
        click.option("--model", metavar="SOURCE", help=source),
        click.option("--models-dir", metavar="DIR", help="Offer every GGUF file in it, loaded on demand."),
        click.option(
            "--backend", metavar="URL", multiple=True, help="An engine that already runs. Repeatable."
        ),
        click.option("--context", type=int, metavar="TOKENS", help="The context of a slot.  [default: 4096]"),
        click.option("--slots", type=int, metavar="N", help="Requests run at once.  [default: 4]"),
        click.option("--gpu-layers", type=int, metavar="N", help="-1 is all.  [default: as many as fit]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command
