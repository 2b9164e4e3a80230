"""`serve`: everything, supervised."""

import json
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from llm_server.commands.settings import Load, reloader, start_logging, with_address, with_settings
from llm_server.config import Config, ModelConfig, parse_config
from llm_server.errors import SetupError


@dataclass(frozen=True)
class ModelFlags:
    model: str | None = None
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
        if not models:
            name = sources.model_name(self.model or ("default" if self.backend else starter.REPOSITORY))
            models = {name: ModelConfig(aliases=("*",))}
        if len(models) == 1 and not any(model.source or model.backends for model in models.values()):
            models = {name: replace(model, source=starter.REPOSITORY) for name, model in models.items()}
        # Through plain values, so that the flags are checked exactly as the file is.
        raw = msgspec.to_builtins(config)
        raw["models"] = {name: self._overlay(name, model) for name, model in models.items()}
        return parse_config(raw, "flags")

    def _overlay(self, name: str, model: ModelConfig) -> dict[str, Any]:
        raw: dict[str, Any] = msgspec.to_builtins(model)
        if self.backend:
            raw |= {
                "source": "",
                "backends": [{"url": url, "model": self.model or ""} for url in self.backend],
            }
        elif self.model:
            raw |= {"source": self.model, "backends": []}
        if not raw["source"] and not raw["backends"]:
            raise SetupError(f"models.{name} needs a source or backends.")
        sizes = {key: value for key in ("context", "slots") if (value := getattr(self, key)) is not None}
        for engine in raw["backends"] or [raw]:
            engine.update(sizes)
        return raw if self.gpu_layers is None else raw | {"gpu_layers": self.gpu_layers}


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    source = "A GGUF file, or owner/repo[:file or quantisation]. With --backend, the model's name there."
    options = [
        click.option("--model", metavar="SOURCE", help=source),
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


@click.command()
@with_model_flags
@with_address
@with_settings
def serve(load: Load, **flags: Any) -> None:
    """Start Redis, the engines, the web server and a worker, and keep them running."""
    from llm_server.embedded import sources, stack

    def load_with_flags() -> Config:
        config = ModelFlags(**flags).apply(load())
        for model in config.models.values():
            if model.source:
                sources.find_model(model.source)  # a wrong path is refused before anything starts
        return config

    config = load_with_flags()
    start_logging(config.server)
    reload = reloader(load_with_flags, config.server)
    stack.run(config, reload, lambda url, ready: click.echo(banner(config, url, ready)))


def banner(config: Config, url: str, ready: bool) -> str:
    from llm_server.embedded import starter
    from llm_server.embedded.data_folder import DataFolder

    key = DataFolder(config.server).admin_key
    message = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": next(iter(config.models)), "messages": [message], "max_tokens": 64})
    lines = [
        "",
        f"llm-server is {'ready' if ready else 'listening'} at {url}",
        "",
        f"  API        {url}/v1",
        f"  Admin      {url}/admin",
        f"  Admin key  {key}",
        f"  Models     {', '.join(config.models)}",
        "",
        "Try it:",
        "",
        f"  curl {shlex.quote(f'{url}/v1/chat/completions')} \\",
        f'    -H "Authorization: Bearer $(cat {shlex.quote(str(key))})" \\',
        "    -H 'Content-Type: application/json' \\",
        f"    -d {shlex.quote(body)}",
        "",
    ]
    if not ready:
        lines += ["No backend is up yet, so requests get 503 until one is. The warnings above say why.", ""]
    if any(model.source == starter.REPOSITORY for model in config.models.values()):
        lines += ["The starter model is tiny. For real use, choose another with --model.", ""]
    return "\n".join(lines)
