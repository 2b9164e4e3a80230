"""`batches`: every account's unfinished batches."""

import click
import msgspec

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store
from llm_server.commands.tables import print_table, utc_time


@click.group()
def batches() -> None:
    """List and cancel any account's batches."""


@batches.command("list")
@click.option("--account", metavar="NAME", default="", help="Only this account's.")
@click.option("--json", "as_json", is_flag=True, help="As /admin/api/batches gives them.")
@with_settings
def list_batches(load: Load, account: str, as_json: bool) -> None:
    """Show the unfinished batches, oldest first."""
    from llm_server.records.batches import Batches

    config = as_served(load())
    with open_store(config.server) as store:
        stored = Batches(store, config)
        listed = stored.summaries(stored.active_ids(account))
    if as_json:
        click.echo(msgspec.json.encode(listed))
        return
    print_table(
        ("ID", "ACCOUNT", "STATUS", "COMPLETED", "FAILED", "TOTAL", "CREATED"),
        [(b.id, b.account, b.status, b.completed, b.failed, b.total, utc_time(b.created_at)) for b in listed],
    )


@batches.command()
@click.argument("batch_id", metavar="ID")
@with_settings
def cancel(load: Load, batch_id: str) -> None:
    """Cancel the batch ID. Its owner keeps the answers so far."""
    from llm_server.records.batches import Batches
    from llm_server.usage import audit

    config = as_served(load())
    with open_store(config.server) as store:
        batch, changed = Batches(store, config).cancel_for_operator(batch_id)
        if changed:
            audit.record(store, audit.COMMAND_LINE, "", "cancel_batch", batch.id, f"of {batch.account}")
    click.echo(f"{batch.id} of {batch.account} is {batch.status}", err=True)
