"""The commands of `keys` that act on whole accounts: their state, their import and their deletion."""

import os
import sys
from typing import BinaryIO

import click
import msgspec

from llm_server.commands.management import managing
from llm_server.commands.settings import Load, with_settings
from llm_server.commands.tables import print_table


@click.command("accounts")
@click.option(
    "--state", type=click.Choice(["active", "pending", "suspended"]), help="Only those in this state."
)
@click.option("--team", metavar="TEAM", default="", help="Only this team's.")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@with_settings
def list_accounts(load: Load, state: str | None, team: str, as_json: bool) -> None:
    """Show the accounts, with those that have no key: a frontend's people, and newcomers."""
    from llm_server.accounts.directory import account_json, matching

    with managing(load) as management:
        found = matching(management.store, team=team, state=state or "")
    if as_json:
        click.echo(msgspec.json.encode([account_json(account) for account in found]))
        return
    rows = [(each.name, each.state, each.tier, each.team or "-", each.email or "-") for each in found]
    print_table(("ACCOUNT", "STATE", "TIER", "TEAM", "EMAIL"), rows)


@click.command()
@click.argument("name")
@with_settings
def suspend(load: Load, name: str) -> None:
    """Refuse the account NAME and end its requests. It keeps its keys and all that it stored."""
    with managing(load) as management:
        management.set_state(name, "suspended")
    click.echo(f"{name} is suspended", err=True)


@click.command()
@click.argument("name")
@with_settings
def resume(load: Load, name: str) -> None:
    """Serve the suspended account NAME again."""
    with managing(load) as management:
        management.set_state(name, "active")
    click.echo(f"{name} is active", err=True)


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@with_settings
def approve(load: Load, names: tuple[str, ...]) -> None:
    """Let in newcomers who wait for approval. `keys accounts --state pending` lists them."""
    with managing(load) as management:
        management.approve(names)
    for name in names:
        click.echo(f"{name} is active", err=True)


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check the file and say what would happen.")
@click.option("--no-keys", is_flag=True, help="Make no key for a row that has none.")
@with_settings
def import_accounts(load: Load, file: BinaryIO, dry_run: bool, no_keys: bool) -> None:
    """Create accounts from a CSV, and print their new keys as CSV.

    Its columns: name or email; and any of tier, team, models, expires, and for a key that exists
    elsewhere, key or sha256. Nothing is imported unless every row is good.
    """
    from llm_server.accounts.importing import Import, ImportedRow, summary
    from llm_server.accounts.roster import MAX_BYTES
    from llm_server.usage.spreadsheets import csv_text

    data, done = file.read(MAX_BYTES + 1), list[ImportedRow]()
    with managing(load) as management:
        planned = Import(management, data, make_keys=not no_keys)
        for note in planned.notes:
            click.echo(note, err=True)
        try:
            done += planned.rows if dry_run else planned.apply()
        finally:  # The keys that were made before a failure cannot be shown again.
            lines = ((row.account, row.email, row.tier, row.team, row.secret) for row in done)
            for piece in csv_text(("account", "email", "tier", "team", "key"), lines):
                sys.stdout.buffer.write(piece.encode())
            sys.stdout.flush()
    click.echo(f"{'Would import' if dry_run else 'Imported'}: {summary(done)}", err=True)


@click.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask, even at a terminal.")
@with_settings
def purge(load: Load, name: str, yes: bool) -> None:
    """Delete the account NAME with its keys and all that it stored."""
    from llm_server.accounts.purge import purge as purge_account

    if not yes and os.isatty(0):
        click.confirm(f"Delete {name} and all that it stored?", abort=True, err=True)
    with managing(load) as management:
        purge_account(management.store, management.config, name)
        management.log("purge_account", name, "")
    click.echo(f"Deleted {name} and all that it stored", err=True)


COMMANDS = (list_accounts, suspend, resume, approve, import_accounts, purge)
