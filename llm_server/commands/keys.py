"""`keys`: accounts and their keys. Standard output carries only new keys or a list, for scripts."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
import msgspec

from llm_server.accounts.expiry import read_expiry
from llm_server.commands.accounts import COMMANDS
from llm_server.commands.management import managing
from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import open_store, require_supported_redis
from llm_server.commands.tables import print_table, utc_time
from llm_server.config import Config
from llm_server.errors import GatewayError, SetupError

if TYPE_CHECKING:
    from llm_server.accounts.keys import Accounts, KeyRecord, KeyRole
    from llm_server.accounts.management import AccountChange

_WHEN = "Such as 12h, 30d, 2030-01-31, 2030-01-31T18:00 (UTC) or never."

_tier_option = click.option("--tier", metavar="TIER", help="The account's tier.")
_models_option = click.option("--models", metavar="A,B", help="The models it may use; '*' is all of them.")
_team_option = click.option("--team", metavar="TEAM", help="Its team; '' is none.")
_email_option = click.option("--email", metavar="ADDRESS", help="Its owner's address; '' is none.")


@click.group(commands=COMMANDS)
def keys() -> None:
    """Manage accounts and their API keys."""


@keys.command()
@click.argument("name")
@_tier_option
@_models_option
@_team_option
@_email_option
@click.option("--admin", is_flag=True, help="The key also opens the admin pages.")
@click.option("--read-only", is_flag=True, help="An admin key that can only look.")
@click.option("--frontend", is_flag=True, help="The key names the people it speaks for, as Open WebUI does.")
@click.option("--expires", metavar="WHEN", default="never", help=_WHEN)
@with_settings
def create(
    load: Load, name: str, admin: bool, read_only: bool, frontend: bool, expires: str, **fields: str | None
) -> None:
    """Print a new key for the account NAME, which is made if it is new."""
    role: KeyRole = "read-only" if read_only else "admin" if admin else "user"
    until = parse_expiry(expires, time.time())
    with managing(load) as management:
        click.echo(
            management.create_key(name, _change(**fields), role=role, expires=until, frontend=frontend)[0]
        )


@keys.command()
@click.argument("name")
@_tier_option
@_models_option
@_team_option
@_email_option
@click.option("--people", is_flag=True, help="Also change the accounts that NAME has made as a frontend.")
@with_settings
def update(load: Load, name: str, people: bool, **fields: str | None) -> None:
    """Change the tier, models, team or address of the account NAME."""
    if all(value is None for value in fields.values()):
        raise click.UsageError("Give --tier, --models, --team or --email.")
    with managing(load) as management:
        account = management.change_account(name, _change(**fields), with_people=people)
    team = f", team {account.team}" if account.team else ""
    click.echo(f"{name}: tier {account.tier}, models {','.join(account.models) or '*'}{team}", err=True)


@keys.command("list")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@with_settings
def list_keys(load: Load, as_json: bool) -> None:
    """Show every key, without its secret."""
    with managing(load) as management:
        rows: list[dict[str, Any]] = [
            {
                "id": key.id,
                "account": account.name,
                "role": key.role,
                "tier": account.tier,
                "models": account.models,
                "hint": key.hint,
                "created": key.created,
                "expires": key.expires or None,
                "team": account.team,
                "state": account.state,
                "name": key.name,
                "frontend": key.frontend,
            }
            for key, account in management.accounts.list()
        ]
    if as_json:
        click.echo(msgspec.json.encode(rows))
        return
    for row in rows:
        row["models"], row["created"] = ",".join(row["models"]) or "*", utc_time(row["created"])
        row["expires"] = utc_time(row["expires"]) if row["expires"] else "never"
        row["role"] = "frontend" if row["frontend"] else row["role"]
    columns = ("ID", "ACCOUNT", "ROLE", "TIER", "MODELS", "HINT", "CREATED", "EXPIRES", "TEAM", "STATE")
    print_table(columns, [[row[column.lower()] or "-" for column in columns] for row in rows])


@keys.command()
@click.argument("target")
@click.option("--expires", metavar="WHEN", required=True, help=_WHEN)
@with_settings
def extend(load: Load, target: str, expires: str) -> None:
    """Set a new expiry, even for an expired key. TARGET is a key, its id, or an account that has one key."""
    until = parse_expiry(expires, time.time())
    with managing(load) as management:
        key = management.extend_key(management.accounts.find_one(target), until)
    click.echo(f"{key.id} of {key.account} expires {utc_time(until) if until else 'never'}", err=True)


@keys.command()
@click.argument("target")
@with_settings
def rotate(load: Load, target: str) -> None:
    """Replace a key and print the new one. TARGET is a key, its id, or an account that has one key."""
    from llm_server.embedded.data_folder import DataFolder, write_private

    with managing(load) as management:
        old = management.accounts.find_one(target)
        if old.expired(time.time()):
            raise SetupError("That key has expired, and so would its replacement. Use `keys extend` first.")
        on_file = _key_on_file(management.config, management.accounts)
        click.echo(secret := management.rotate_key(old))
        if on_file == old:
            write_private(DataFolder(management.config.server).admin_key, f"{secret}\n".encode())


@keys.command()
@click.argument("target")
@with_settings
def revoke(load: Load, target: str) -> None:
    """End a key at once. TARGET is a key, its id, or an account for all its keys."""
    with managing(load) as management:
        for key in management.revoke_keys(target):
            click.echo(f"Revoked {key.id} of {key.account}", err=True)


@keys.command("first-admin", hidden=True)
@with_settings
def first_admin(load: Load) -> None:
    """Run by `serve`: write admin.key if it is missing, or if this Redis has no admin key at all."""
    from llm_server.accounts.keys import Accounts
    from llm_server.backup.restoring import require_no_unfinished_restore
    from llm_server.embedded.data_folder import DataFolder, write_private

    config = load()
    path = DataFolder(config.server).admin_key
    with open_store(config.server) as store:
        require_supported_redis(store.redis.info())  # this is `serve`'s first use of Redis
        require_no_unfinished_restore(store)
        accounts = Accounts(store)
        if _key_on_file(config, accounts):
            return
        if path.exists() and any(key.role == "admin" for key, _ in accounts.list()):
            click.echo(f"The key in {path} is not valid. Delete the file to get a new one.", err=True)
        else:
            write_private(path, f"{accounts.create('admin', role='admin')[0]}\n".encode())


def parse_expiry(text: str, now: float, option: str = "--expires") -> int:
    try:
        expires = read_expiry(text, now)
    except ValueError as error:
        raise SetupError(f"{option}: {error}") from None
    if 0 < expires <= round(now):
        raise SetupError(f"{option}: {text!r} is past.")
    return expires


def _change(tier: str | None, models: str | None, team: str | None, email: str | None) -> "AccountChange":
    from llm_server.accounts.management import AccountChange

    names = None if models is None else [name.strip() for name in models.split(",")]
    return AccountChange(tier, [] if names == ["*"] else names, team, email)


def _key_on_file(config: Config, accounts: "Accounts") -> "KeyRecord | None":
    from llm_server.embedded.data_folder import DataFolder

    with suppress(OSError, GatewayError):
        return accounts.find(DataFolder(config.server).admin_key.read_text().strip())[0]
    return None
