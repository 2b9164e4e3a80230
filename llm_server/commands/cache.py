"""`cache`: the cached replies and saved prompts."""

import click

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store


@click.group()
def cache() -> None:
    """Manage the cached replies and saved prompts."""


@cache.command()
@click.option("--account", metavar="NAME", default="", help="Only what this account made.")
@with_settings
def clear(load: Load, account: str) -> None:
    """Forget the cached replies and the saved prompts. Document caches keep their documents."""
    from llm_server.store.cache import clear_cache
    from llm_server.store.states import clear_states

    with open_store(as_served(load()).server) as store:
        click.echo(f"Cached replies forgotten: {clear_cache(store, account)}")
        click.echo(f"Saved prompts erased: {clear_states(store, account)}")
