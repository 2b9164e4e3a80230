"""The status page, the admin pages, their JSON and the metrics, as one blueprint."""

from flask import Blueprint, Response, redirect, render_template
from flask.blueprints import BlueprintSetupState
from werkzeug import Response as Redirection

from llm_server.admin import (
    access,
    batches,
    caches,
    history,
    invitations,
    keys,
    metrics,
    models,
    operations,
    overview,
    playground,
    public,
    teams,
    usage,
)
from llm_server.admin.bookkeeping import aggregate_forever
from llm_server.admin.portal import routes as portal

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

blueprint = Blueprint("admin", __name__, static_folder="static", template_folder="templates")
for part in (
    public,
    access,
    overview,
    history,
    models,
    operations,
    batches,
    keys,
    teams,
    usage,
    caches,
    playground,
    metrics,
    invitations,
    portal,
):
    blueprint.register_blueprint(part.blueprint)


@blueprint.record_once
def _start(state: BlueprintSetupState) -> None:
    pipeline = state.app.extensions["llm_server"]
    pipeline.background.spawn(aggregate_forever, pipeline)


@blueprint.after_request
def _protect(response: Response) -> Response:
    response.headers["content-security-policy"] = _POLICY
    response.headers["x-content-type-options"] = "nosniff"
    response.headers["referrer-policy"] = "same-origin"
    response.headers.setdefault("cache-control", "no-store")
    return response


@blueprint.get("/admin")
def page() -> str:
    """The page holds no data, so it needs no key."""
    return render_template("admin.html")


@blueprint.get("/admin/")
def page_without_slash() -> Redirection:
    return redirect("../admin")
