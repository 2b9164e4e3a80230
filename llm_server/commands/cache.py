"""`cache`: the cached replies and saved prompts."""

import click

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store


@click.group()
def cache() -> None:
    """Manage the cached replies and saved prompts."""


@cache.command()
@click.option("--account", metavar="NAME", help="Only what this account made.")
@with_settings
def clear(load: Load, account: str | None) -> None:
    """Forget the cached replies and the saved prompts. Document caches keep their documents."""
    from llm_server.cache.replies import clear_cache
    from llm_server.cache.snapshots import clear_snapshots

    if account == "":  # as from a shell variable that is not set
        raise click.UsageError("--account is empty. Leave it out to clear every account's.")
    with open_store(as_served(load()).server) as store:
        click.echo(f"Cached replies forgotten: {clear_cache(store, account or '')}")
        click.echo(f"Saved prompts erased: {clear_snapshots(store, account or '')}")
