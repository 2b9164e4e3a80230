"""`invitations`: links by which people join. Standard output carries only a link or the list, for scripts."""

import socket
import time
from urllib.parse import urlsplit

import click
import msgspec

from llm_server.commands.keys import parse_expiry
from llm_server.commands.management import managing
from llm_server.commands.settings import Load, with_settings
from llm_server.commands.tables import print_table, utc_time
from llm_server.config import ServerConfig
from llm_server.errors import SetupError

_url_option = click.option(
    "--url", metavar="URL", help="The address at which people reach this server, if it is behind a proxy."
)
_access_option = click.option(
    "--access-until", metavar="WHEN", help="When the sign-in link, and the keys made with it, stop working."
)


@click.group()
def invitations() -> None:
    """Let people make their own accounts and keys."""


@invitations.command()
@click.option("--uses", type=int, default=1, show_default=True, help="How many people may join.")
@click.option("--tier", metavar="TIER", default="default", help="Their tier.")
@click.option("--team", metavar="TEAM", default="", help="Their team.")
@click.option("--expires", metavar="WHEN", default="7d", show_default=True, help="Such as 12h or 2030-01-31.")
@_access_option
@click.option("--note", metavar="TEXT", default="", help="Shown in the list, and not to those who join.")
@_url_option
@with_settings
def create(
    load: Load,
    uses: int,
    tier: str,
    team: str,
    expires: str,
    access_until: str | None,
    note: str,
    url: str | None,
) -> None:
    """Print a new invitation link."""
    ends, until = parse_expiry(expires, time.time()), _until(access_until) or 0
    with managing(load) as management:
        base = _base(url, management.config.server)
        path, _ = management.invite(
            uses=uses, expires=ends, tier=tier, team=team, access_until=until, note=note
        )
    click.echo(f"{base}/{path}")


@invitations.command("list")
@click.option("--json", "as_json", is_flag=True, help="As /admin/api/invitations gives them.")
@with_settings
def list_invitations(load: Load, as_json: bool) -> None:
    """Show the invitations, newest first, without their links."""
    with managing(load) as management:
        found = management.invitations.list()
    if as_json:
        click.echo(msgspec.json.encode([each.as_json(used) for each, used in found]))
        return
    rows = []
    for each, used in found:
        until = utc_time(each.access_until) if each.access_until else "-"
        terms = (each.tier, each.team or "-", utc_time(each.expires), until)
        rows.append((each.id, f"{used}/{each.uses}", *terms, each.note))
    print_table(("ID", "USED", "TIER", "TEAM", "EXPIRES", "ACCESS UNTIL", "NOTE"), rows)


@invitations.command()
@click.argument("id")
@with_settings
def revoke(load: Load, id: str) -> None:
    """Close the invitation ID. Those who have joined keep their accounts."""
    with managing(load) as management:
        management.revoke_invitation(id)
    click.echo(f"Revoked {id}", err=True)


@invitations.command()
@click.argument("name")
@_access_option
@_url_option
@with_settings
def link(load: Load, name: str, access_until: str | None, url: str | None) -> None:
    """Print a new sign-in link for the account NAME. Its earlier one stops working."""
    with managing(load) as management:
        base = _base(url, management.config.server)
        path, made = management.replace_link(name, _until(access_until))
    if 0 < made.access_until <= time.time():
        click.echo(f"The access of {name} has ended. Give --access-until to extend it.", err=True)
    click.echo(f"{base}/{path}")


def _until(text: str | None) -> int | None:
    return None if text is None else parse_expiry(text, time.time(), "--access-until")


def _base(url: str | None, server: ServerConfig) -> str:
    if url is None:
        host = socket.gethostname() if server.host in ("0.0.0.0", "::") else server.host
        return f"http://[{host}]:{server.port}" if ":" in host else f"http://{host}:{server.port}"
    if not url.startswith(("http://", "https://")) or not urlsplit(url).netloc:
        raise SetupError(f"--url: {url!r} is not like https://llm.example.org.")
    return url.rstrip("/").removesuffix("/v1")
