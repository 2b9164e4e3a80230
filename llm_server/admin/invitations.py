"""Invitation links: making, listing and revoking them. Also replacing a lost sign-in link."""

from flask import Response
from msgspec import Struct

from llm_server.admin.access import guarded
from llm_server.admin.keys import Days, expiry_in, management
from llm_server.admin.paging import Page
from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.paging import query

blueprint = guarded("invitations")


class NewInvitation(Struct, forbid_unknown_fields=True):
    uses: int = 1
    tier: str = "default"
    team: str = ""
    expires_in_days: Days = 7
    access_days: Days | None = None
    note: str = ""


class NewLink(Struct, forbid_unknown_fields=True):
    name: str
    access_days: Days | None = None


@blueprint.get("/invitations")
def listing() -> Response:
    page, found = query(Page), management().invitations.list()
    shown = [each.as_json(used) for each, used in found[page.offset : page.offset + page.limit]]
    teams = [team.name for team in management().teams.list()]
    return json_response({"invitations": shown, "count": len(found), "teams": teams})


@blueprint.post("/invitations")
def create() -> Response:
    asked = current().body(NewInvitation)
    link, invitation = management().invite(
        uses=asked.uses,
        expires=expiry_in(asked.expires_in_days),
        tier=asked.tier,
        team=asked.team,
        access_until=expiry_in(asked.access_days),
        note=asked.note,
    )
    return json_response(invitation.as_json(0) | {"link": link}, 201)


@blueprint.delete("/invitations/<id>")
def revoke(id: str) -> Response:
    management().revoke_invitation(id)
    return json_response({"id": id, "revoked": True})


@blueprint.post("/sign-in-links")
def replace_link() -> Response:
    asked = current().body(NewLink)
    link, made = management().replace_link(asked.name, expiry_in(asked.access_days) or None)
    return json_response(
        {"account": made.account, "link": link, "access_until": made.access_until or None}, 201
    )
