import secrets

import pytest


class Operator:
    """Calls /admin/api with a new admin key of its own."""

    def __init__(self, gateway, role="admin"):
        self.gateway = gateway
        self.name = f"operator-{secrets.token_hex(4)}"
        self.key, self.record = gateway.accounts.create(self.name, role=role)

    def call(self, method, path, body=None, **options):
        return self.gateway.request(method, f"/admin/api/{path}", key=self.key, json=body, **options)

    def get(self, path, web=0, **params):
        reply = self.call("GET", path, params=params, web=web)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def actions(self):
        """What the log has of this operator, oldest first."""
        logged = self.get("log", limit=500)["actions"]
        return [(each["action"], each["target"]) for each in logged if each["account"] == self.name][::-1]


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium  # most of these tests have no need of Playwright

    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def operator_of():
    return Operator


@pytest.fixture
def admin(gateway):
    return Operator(gateway)
