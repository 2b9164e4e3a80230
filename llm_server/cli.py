"""The `llm-server` command. To add a command, write a module in commands/ and list it in COMMANDS.

Those modules import what they need inside the command: `serve` must stay small, and `web` and `worker`
must be patched by gevent before anything imports ssl.
"""

import errno
from typing import Any

import click

from llm_server.commands import (
    backup,
    batches,
    cache,
    check,
    documents,
    engine,
    invitations,
    keys,
    models,
    parts,
    serve,
    status,
    teams,
)
from llm_server.errors import GatewayError, SetupError

COMMANDS: list[click.Command] = [
    serve.serve,
    parts.web,
    parts.worker,
    keys.keys,
    teams.teams,
    invitations.invitations,
    models.models,
    status.status,
    check.check,
    batches.batches,
    cache.cache,
    documents.documents,
    engine.engine,
    backup.backup,
    backup.restore,
]


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (SetupError, GatewayError) as error:
            raise click.ClickException(str(error)) from None
        except UnicodeEncodeError as error:
            raise click.ClickException(f"An argument or a setting is not valid text: {error}") from None
        except OSError as error:
            if error.errno == errno.ENOSPC and not error.filename:
                raise click.ClickException(str(error.strerror)) from None
            if not error.filename:
                raise
            raise click.ClickException(f"{error.filename}: {error.strerror}") from None


@click.group(cls=_Program, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llm-server")
def main() -> None:
    """Share a few self-hosted language models among many people, through the OpenAI API."""
