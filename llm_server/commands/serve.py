"""`serve`: everything, supervised."""

import json
import shlex
from typing import Any

import click

from llm_server.commands.model_flags import ModelFlags, with_model_flags
from llm_server.commands.settings import Load, reloader, with_address, with_settings
from llm_server.config import Config
from llm_server.runtime.logs import start_logging


@click.command()
@with_model_flags
@click.option(
    "--device", "devices", metavar="NAME", multiple=True, help="Run only this one of [devices]. Repeatable."
)
@with_address
@with_settings
def serve(load: Load, devices: tuple[str, ...], **flags: Any) -> None:
    """Start Redis, the engines, the web server and a worker, and keep them running."""
    from llm_server.embedded import sources, stack

    def load_with_flags() -> Config:
        config = ModelFlags(**flags).apply(load())
        first, *others = config.models.values()
        if first.source and not others:
            sources.find_model(
                first.source
            )  # a wrong path to the only model is refused before anything starts
        return config

    config = load_with_flags()
    start_logging(config.server.log_level)
    reload = reloader(load_with_flags, config.server)
    stack.run(config, reload, lambda url, ready: click.echo(banner(config, url, ready)), devices)


def banner(config: Config, url: str, ready: bool) -> str:
    from llm_server.embedded import starter
    from llm_server.embedded.data_folder import DataFolder
    from llm_server.embedded.default_build import build_advice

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
    if all(model.source == starter.REPOSITORY for model in config.models.values()):
        how = "--model" if len(config.models) == 1 else "each model's `source`"
        lines += [f"The starter model is tiny. For real use, choose another with {how}.", ""]
    if advice := build_advice(config):
        lines += [advice, ""]
    return "\n".join(lines)
