"""An OpenID provider on loopback: oidc-provider-mock, with the check of PKCE that it lacks, and faults."""

import base64
import hashlib
import sys
from contextlib import contextmanager

import requests

from tests.support.parts import Part, answers, free_port


class Provider(Part):
    """It is at `localhost`, which to a browser is another site than the gateway's 127.0.0.1."""

    def __init__(self, folder):
        port = free_port()
        url = f"http://localhost:{port}"
        command = [sys.executable, "-m", "tests.support.provider", port]
        super().__init__(command, folder / "provider.log", url, lambda: answers(f"{url}/jwks"))

    def add(self, subject, **claims):
        requests.put(f"{self.url}/users/{subject}", json=claims, timeout=30).raise_for_status()

    @contextmanager
    def faulty(self, **fault):
        """`claims` replace the ID token's, or with None remove them; `forged` signs it with another key."""
        requests.put(f"{self.url}/fault", json=fault, timeout=30).raise_for_status()
        try:
            yield
        finally:
            requests.put(f"{self.url}/fault", json={}, timeout=30).raise_for_status()


def _signing_key():
    import flask
    from joserfc import jwk

    return jwk.RSAKey.import_key(flask.g.oidc_provider_mock_storage.jwk.as_dict(is_private=True))


def _adapt_mock_to_authlib():
    """Version 0.3.4 of the mock uses parts of Authlib's server side that 1.10 has moved."""
    import flask
    from authlib.oauth2 import OAuth2Request
    from oidc_provider_mock._app import OpenIDCode

    OAuth2Request.redirect_uri = property(lambda request: request.payload.redirect_uri)
    OAuth2Request.data = property(lambda request: request.payload.data)
    OpenIDCode.get_client_claims = lambda *_: {"iss": flask.request.host_url.rstrip("/")}
    OpenIDCode.resolve_client_private_key = lambda *_: _signing_key()


def _serve(port):
    import flask
    import jinja2
    import oidc_provider_mock
    from joserfc import jwk, jwt
    from werkzeug.serving import make_server

    _adapt_mock_to_authlib()
    app, fault, challenges = oidc_provider_mock.app(), {}, {}
    app.debug, app.wsgi_app = False, app.wsgi_app.app  # without Werkzeug's debugger
    # The mock's own frame loads a style sheet from the internet.
    frame = jinja2.DictLoader({"_base.html": "<!doctype html>{% block content %}{% endblock %}"})
    app.jinja_loader = jinja2.ChoiceLoader([frame, app.jinja_loader])

    @app.put("/fault")
    def set_fault():
        fault.clear()
        fault.update(flask.request.json)
        return ""

    @app.before_request
    def check_code():
        if flask.request.path != "/oauth2/token":
            return None
        form = flask.request.form
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        if challenges.get(form["code"]) != base64.urlsafe_b64encode(digest).rstrip(b"=").decode():
            return {"error": "invalid_grant", "error_description": "wrong code or verifier"}, 400
        if fault.get("code_expired"):
            return {"error": "invalid_grant", "error_description": "the code has expired"}, 400
        return fault.get("answer")

    @app.after_request
    def note_or_spoil(response):
        if flask.request.path == "/oauth2/authorize" and "code=" in (response.location or ""):
            code = response.location.partition("code=")[2].partition("&")[0]
            challenges[code] = flask.request.args["code_challenge"]
        if flask.request.path == "/oauth2/token" and fault.keys() & {"claims", "forged"}:
            key = _signing_key()
            token = jwt.decode(response.json["id_token"], key)
            claims = {k: v for k, v in (token.claims | fault.get("claims", {})).items() if v is not None}
            signer = jwk.RSAKey.generate_key() if fault.get("forged") else key
            response.data = flask.json.dumps(
                response.json | {"id_token": jwt.encode(token.header, claims, signer)}
            )
        return response

    make_server("127.0.0.1", port, app, threaded=True).serve_forever()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
