"""The /account page and its JSON, as one blueprint."""

from flask import Blueprint, redirect, render_template
from werkzeug import Response as Redirection

from llm_server.admin.portal import own_account, sign_in
from llm_server.api.context import current

blueprint = Blueprint("portal", __name__)
blueprint.register_blueprint(sign_in.blueprint)
blueprint.register_blueprint(own_account.blueprint)


@blueprint.get("/account")
def page() -> str:
    """The page holds no data, so it needs no session. The provider also sends people back to it."""
    return render_template("account.html")


@blueprint.get("/account/")
def page_without_slash() -> Redirection:
    return redirect("../account")


@blueprint.app_template_global()
def has_provider() -> bool:
    return current().pipeline.config.auth.oidc is not None
