"""`teams`: accounts that share one weight, and perhaps one budget of tokens."""

from typing import TYPE_CHECKING

import click
import msgspec

from llm_server.commands.management import managing
from llm_server.commands.settings import Load, with_settings
from llm_server.commands.tables import print_table

if TYPE_CHECKING:
    from llm_server.accounts.teams import Period

_weight_option = click.option(
    "--weight", type=float, metavar="W", help="Its share beside other teams; 1 at first."
)
_budget_option = click.option("--budget", type=int, metavar="TOKENS", help="For all its accounts; 0 is none.")
_period_option = click.option(
    "--period", type=click.Choice(["day", "month"]), help="What the budget is for, in UTC; a month at first."
)


@click.group()
def teams() -> None:
    """Manage teams. `keys create` and `keys update` put an account in one."""


@teams.command()
@click.argument("name")
@_weight_option
@_budget_option
@_period_option
@with_settings
def create(load: Load, name: str, weight: float | None, budget: int | None, period: "Period | None") -> None:
    """Make the team NAME."""
    from llm_server.accounts.management import terms_of
    from llm_server.accounts.teams import Team

    team = Team(name, 1 if weight is None else weight, budget or 0, period or "month")
    with managing(load) as management:
        management.create_team(team)
    click.echo(f"{name}: {terms_of(team)}", err=True)


@teams.command()
@click.argument("name")
@_weight_option
@_budget_option
@_period_option
@with_settings
def update(load: Load, name: str, weight: float | None, budget: int | None, period: "Period | None") -> None:
    """Change the weight or the budget of the team NAME."""
    from llm_server.accounts.management import terms_of

    if (weight, budget, period) == (None, None, None):
        raise click.UsageError("Give --weight, --budget or --period.")
    with managing(load) as management:
        team = management.change_team(name, weight, budget, period)
    click.echo(f"{name}: {terms_of(team)}", err=True)


@teams.command("list")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@with_settings
def list_teams(load: Load, as_json: bool) -> None:
    """Show every team, with the tokens that it has used in its present period."""
    with managing(load) as management:
        listed = management.teams.listings(management.teams.list())
    if as_json:
        click.echo(msgspec.json.encode(listed))
        return
    rows = [
        (team.name, f"{team.weight:g}", team.members, team.budget or "none", team.period, team.used)
        for team in listed
    ]
    print_table(("NAME", "WEIGHT", "MEMBERS", "BUDGET", "PERIOD", "USED"), rows)


@teams.command()
@click.argument("name")
@with_settings
def delete(load: Load, name: str) -> None:
    """Delete the team NAME. Its accounts stay, with no team, and its past usage keeps its name."""
    with managing(load) as management:
        members = management.delete_team(name)
    click.echo(f"Deleted {name}. Accounts that now have no team: {members}", err=True)
