"""Teams: listing, creating, changing and deleting. As for accounts, a name is never part of a path."""

from flask import Response
from msgspec import Struct

from llm_server.accounts.teams import Period, Team
from llm_server.admin.access import guarded
from llm_server.admin.keys import management
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query
from llm_server.errors import invalid

blueprint = guarded("teams")


class Named(Struct, forbid_unknown_fields=True):
    name: str


class TeamFields(Named, forbid_unknown_fields=True):
    weight: float | None = None
    budget: int | None = None
    period: Period | None = None


@blueprint.get("/teams")
def list_teams() -> Response:
    teams = management().teams
    return json_response({"teams": teams.listings(teams.list())})


@blueprint.post("/teams")
def create() -> Response:
    asked = current().body(TeamFields)
    team = Team(
        asked.name, 1 if asked.weight is None else asked.weight, asked.budget or 0, asked.period or "month"
    )
    management().create_team(team)
    return json_response(management().teams.listings([team])[0], 201)


@blueprint.patch("/teams")
def change() -> Response:
    asked = current().body(TeamFields)
    if asked == TeamFields(asked.name):
        raise invalid("Give 'weight', 'budget' or 'period'.")
    team = management().change_team(asked.name, asked.weight, asked.budget, asked.period)
    return json_response(management().teams.listings([team])[0])


@blueprint.delete("/teams")
def delete() -> Response:
    name = query(Named).name
    return json_response({"name": name, "deleted": True, "members": management().delete_team(name)})
