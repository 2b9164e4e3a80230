"""`web` and `worker`: the two halves of the gateway, each on its own."""

import resource
import signal
import socket
from contextlib import suppress

import click

from llm_server.commands.settings import Load, reloader, with_address, with_settings
from llm_server.config import Config
from llm_server.errors import SetupError
from llm_server.runtime.logs import start_logging


@click.command()
@with_address
@click.option("--listen-fd", type=int, hidden=True)
@with_settings
def web(load: Load, listen_fd: int | None) -> None:
    """Answer HTTP requests. Run any number, against one Redis."""
    _prepare_process()
    from llm_server.runtime import listener
    from llm_server.web import master

    config, reload = _settings(load)
    bound = listener.bind(config.server) if listen_fd is None else socket.socket(fileno=listen_fd)
    master.run(config, reload, bound)


@click.command()
@click.option(
    "--device", "devices", metavar="NAME", multiple=True, help="Also run this device's engines. Repeatable."
)
@click.option("--launcher", default="", hidden=True)
@with_settings
def worker(load: Load, devices: tuple[str, ...], launcher: str) -> None:
    """Run requests on the engines. Run any number, against one Redis."""
    _prepare_process()
    if devices:
        from llm_server.embedded import stack

        stack.run_devices(*_settings(load), devices)
        return
    from gevent import monkey

    monkey.patch_all()
    from workers.main import run

    run(*_settings(load), launcher)


def _prepare_process() -> None:
    # Ignore SIGHUP until its handler is installed. No reload is lost: the settings are read later.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit but still refuses large values, so try smaller ones too.
    for wanted in (hard, 2**16, 10240):
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break


def _settings(load: Load) -> tuple[Config, Load]:
    def load_with_backends() -> Config:
        config = load()
        for name, model in config.models.items():
            if not model.backends and not (model.is_launched and config.devices):
                raise SetupError(
                    f"models.{name} has no backends. Only `llm-server serve` starts engines, "
                    "or `llm-server worker --device` for those of [devices]."
                )
        return config

    config = load_with_backends()
    start_logging(config.server.log_level)
    return config, reloader(load_with_backends, config.server)
