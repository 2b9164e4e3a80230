"""`web` and `worker`: the two halves of the gateway, each on its own."""

import resource
import signal
import socket
from contextlib import suppress

import click

from llm_server.commands.settings import Load, reloader, with_address, with_settings
from llm_server.config import Config
from llm_server.errors import SetupError
from llm_server.logs import start_logging


@click.command()
@with_address
@click.option("--listen-fd", type=int, hidden=True)
@with_settings
def web(load: Load, listen_fd: int | None) -> None:
    """Answer HTTP requests. Run any number, against one Redis."""
    _prepare_process()
    from llm_server import listener
    from llm_server.web import master

    config, reload = _settings(load)
    bound = listener.bind(config.server) if listen_fd is None else socket.socket(fileno=listen_fd)
    master.run(config, reload, bound)


@click.command()
@with_settings
def worker(load: Load) -> None:
    """Run requests on the engines. Run any number, against one Redis."""
    _prepare_process()
    from gevent import monkey

    monkey.patch_all()
    from workers.main import run

    run(*_settings(load))


def _prepare_process() -> None:
    # Until there is a handler a reload must not end the process. The settings are read after the imports.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses more than a figure of its own.
    for wanted in (hard, 2**16, 10240):
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break


def _settings(load: Load) -> tuple[Config, Load]:
    def load_with_backends() -> Config:
        config = load()
        for name, model in config.models.items():
            if not model.backends:
                raise SetupError(f"models.{name} has no backends. Only `llm-server serve` starts engines.")
        return config

    config = load_with_backends()
    start_logging(config.server.log_level)
    return config, reloader(load_with_backends, config.server)
