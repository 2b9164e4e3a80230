"""`keys`: accounts and their keys. Standard output carries only a new key or the list, for scripts."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click
import msgspec

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store, require_fit
from llm_server.commands.tables import print_table
from llm_server.config import DAY, Config
from llm_server.errors import GatewayError, SetupError

if TYPE_CHECKING:
    from llm_server.store.accounts import Accounts, KeyRecord, KeyRole

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}
_LAST_YEAR = 3000

_tier_option = click.option("--tier", metavar="TIER", help="The account's tier.")
_models_option = click.option("--models", metavar="A,B", help="The models it may use; '*' is all of them.")


@click.group()
def keys() -> None:
    """Manage accounts and their API keys."""


@keys.command()
@click.argument("name")
@_tier_option
@_models_option
@click.option("--admin", is_flag=True, help="The key also opens the admin pages.")
@click.option("--read-only", is_flag=True, help="An admin key that can only look.")
@click.option("--expires", metavar="WHEN", help="Such as 12h, 30d, 2030-01-31 or 2030-01-31T18:00 (UTC).")
@with_settings
def create(
    load: Load,
    name: str,
    tier: str | None,
    models: str | None,
    admin: bool,
    read_only: bool,
    expires: str | None,
) -> None:
    """Print a new key for the account NAME, which is made if it is new."""
    config = as_served(load())
    role: KeyRole = "read-only" if read_only else "admin" if admin else "user"
    allowed = _checked(config, tier, models)
    until = 0 if expires is None else parse_expiry(expires, time.time())
    with _accounts(config) as accounts:
        click.echo(accounts.create(name, tier=tier, models=allowed, role=role, expires=until)[0])


@keys.command()
@click.argument("name")
@_tier_option
@_models_option
@with_settings
def update(load: Load, name: str, tier: str | None, models: str | None) -> None:
    """Change the tier or the models of the account NAME."""
    if tier is None and models is None:
        raise click.UsageError("Give --tier, --models or both.")
    config = as_served(load())
    allowed = _checked(config, tier, models)
    with _accounts(config) as accounts:
        account = accounts.update(name, tier=tier, models=allowed)
    click.echo(f"{name}: tier {account.tier}, models {','.join(account.models) or '*'}", err=True)


@keys.command("list")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@with_settings
def list_keys(load: Load, as_json: bool) -> None:
    """Show every key, without its secret."""
    with _accounts(as_served(load())) as accounts:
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
            }
            for key, account in accounts.list()
        ]
    if as_json:
        click.echo(msgspec.json.encode(rows))
        return
    for row in rows:
        row["models"], row["created"] = ",".join(row["models"]) or "*", _date(row["created"])
        row["expires"] = _date(row["expires"]) if row["expires"] else "never"
    columns = ("ID", "ACCOUNT", "ROLE", "TIER", "MODELS", "HINT", "CREATED", "EXPIRES")
    print_table(columns, [[*row.values()] for row in rows])


@keys.command()
@click.argument("target")
@with_settings
def rotate(load: Load, target: str) -> None:
    """Replace a key and print the new one. TARGET is a key, its id, or an account that has one key."""
    from llm_server.embedded.data_folder import DataFolder, write_private

    config = as_served(load())
    with _accounts(config) as accounts:
        if all(key.expired(time.time()) for key in accounts.find(target)):
            raise SetupError("That key has expired, and so would its replacement. Use `keys create`.")
        on_file = _key_on_file(config, accounts)
        secret, _ = accounts.rotate(target)
        click.echo(secret)
        if on_file and not accounts.key(on_file.id):
            write_private(DataFolder(config.server).admin_key, f"{secret}\n".encode())


@keys.command()
@click.argument("target")
@with_settings
def revoke(load: Load, target: str) -> None:
    """End a key at once. TARGET is a key, its id, or an account for all its keys."""
    with _accounts(as_served(load())) as accounts:
        for key in accounts.revoke(target):
            click.echo(f"Revoked {key.id} of {key.account}", err=True)


@keys.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask, even at a terminal.")
@with_settings
def purge(load: Load, name: str, yes: bool) -> None:
    """Delete the account NAME with its keys and all that it stored."""
    from llm_server.store.purge import purge as purge_account

    config = as_served(load())
    if not yes and os.isatty(0):
        click.confirm(f"Delete {name} and all that it stored?", abort=True, err=True)
    with open_store(config.server) as store:
        purge_account(store, config, name)
    click.echo(f"Deleted {name} and all that it stored", err=True)


@keys.command("first-admin", hidden=True)
@with_settings
def first_admin(load: Load) -> None:
    """Run by `serve`: write admin.key if it is missing, or if this Redis has no admin key at all."""
    from llm_server.embedded.data_folder import DataFolder, write_private
    from llm_server.store.accounts import Accounts

    config = load()
    path = DataFolder(config.server).admin_key
    with open_store(config.server) as store:
        require_fit(store.redis.info())  # this is the first that serve asks of Redis
        accounts = Accounts(store)
        if _key_on_file(config, accounts):
            return
        if path.exists() and any(key.role == "admin" for key, _ in accounts.list()):
            click.echo(f"The key in {path} is not valid. Delete the file to get a new one.", err=True)
        else:
            write_private(path, f"{accounts.create('admin', role='admin')[0]}\n".encode())


def parse_expiry(text: str, now: float) -> int:
    try:
        if span := re.fullmatch(r"(\d+) ?([smhdw])", text.strip().lower()):
            moment = datetime.fromtimestamp(now + int(span[1]) * _UNITS[span[2]], UTC)
        else:
            moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError, OSError):
        raise SetupError(
            f"--expires: {text!r} is not like 12h, 30d, 2030-01-31 or 2030-01-31T18:00."
        ) from None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if seconds <= now or moment.year > _LAST_YEAR:
        raise SetupError(f"--expires: {text!r} is not between now and the year {_LAST_YEAR}.")
    return round(seconds)


@contextmanager
def _accounts(config: Config) -> Iterator["Accounts"]:
    from llm_server.store.accounts import Accounts

    with open_store(config.server) as store:
        yield Accounts(store)


def _key_on_file(config: Config, accounts: "Accounts") -> "KeyRecord | None":
    from llm_server.embedded.data_folder import DataFolder

    with suppress(OSError, GatewayError):
        return accounts.find(DataFolder(config.server).admin_key.read_text().strip())[0]
    return None


def _checked(config: Config, tier: str | None, models: str | None) -> list[str] | None:
    """Refuse a tier or a model that the settings lack. Returns the models' own names, none for all."""
    if tier is not None and tier not in config.tiers:
        raise SetupError(f"There is no tier {tier!r}. The settings have: {', '.join(config.tiers)}.")
    if models is None:
        return None
    if models.strip() == "*":
        return []
    known = {
        each: name for name, model in config.models.items() for each in (name, *model.aliases) if each != "*"
    }
    asked = [name.strip() for name in models.split(",")]
    for name in asked:
        if name not in known:
            listing = ", ".join(config.models) or "none; give --config, or run this while serve is running"
            raise SetupError(f"There is no model {name!r}. The settings have: {listing}.")
    return list(dict.fromkeys(known[name] for name in asked))


def _date(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
