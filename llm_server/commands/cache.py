"""`cache`: the response cache."""

import click

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store


@click.group()
def cache() -> None:
    """Manage the response cache."""


@cache.command()
@click.option("--account", metavar="NAME", default="", help="Only the replies that this account made.")
@with_settings
def clear(load: Load, account: str) -> None:
    """Forget the cached replies."""
    from llm_server.store.cache import clear_cache

    with open_store(as_served(load()).server) as store:
        click.echo(f"Cached replies forgotten: {clear_cache(store, account)}")
