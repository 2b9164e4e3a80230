"""A sample of stored teams, frontends' people, identities, invitations and shared documents.

    python -m tests.support.people_snapshot    # writes tests/snapshots/people.json

As in snapshot.py, its keys and links open nothing but the sample itself.
"""

import secrets
import time
from datetime import UTC, datetime

from llm_server.accounts.joining import Joining, Person
from tests.support import snapshot
from tests.support.snapshot import _dump, command, reading

_OIDC = {"issuer": "https://login.example.org", "client_id": "llm", "approval": True}
SETTINGS = snapshot.SETTINGS | {
    "auth": {"own_key_days": 36_500, "oidc": _OIDC | {"group_teams": {"cv": "vision"}}}
}
ANN = {"x-openwebui-user-email": "ann@example.org"}
KIM = Person("subject-1", "kim@example.org", groups=frozenset({"cv"}))

_STORED = (
    "key",
    "account",
    "people",
    "team",
    "identity",
    "invitation",
    "document",
    "shared",
    "usage",
    "audit",
)


def _record(gateway):
    first_day = datetime.now(UTC).date()
    command(gateway, "keys", "purge", "tester")
    keys = {"admin": command(gateway, "keys", "create", "ops", "--admin").strip()}

    def post(path, body=None, key=keys["admin"], **options):
        reply = gateway.post(path, body, key=key, **options)
        assert reply.ok, reply.text
        return reply

    post("/admin/api/teams", {"name": "vision", "weight": 2.5, "budget": 10**9})
    frontend = {"name": "webui", "frontend": True, "tier": "staff", "team": "vision"}
    keys["frontend"] = post("/admin/api/keys", frontend).json()["secret"]
    keys["imported"] = f"sk-{secrets.token_hex(11)}"
    roster = f"name,email,team,key,label\nZoë,zoe@example.org,vision,{keys['imported']},old key\n"
    post("/admin/api/accounts/import", data=roster.encode())

    terms = {"uses": 2, "team": "vision", "expires_in_days": 36_500, "access_days": 36_500, "note": "CS 101"}
    links = {"invitation": post("/admin/api/invitations", terms).json()["link"].partition("=")[2]}
    joined = post("/account/api/join", {"invitation": links["invitation"], "name": "Ada"}, key="")
    links["sign-in"] = joined.json()["link"].partition("=")[2]
    session = {"cookies": joined.cookies, "headers": {"x-csrf-token": joined.json()["csrf_token"]}}
    keys["own"] = post("/account/api/keys", {"name": "laptop"}, key="", **session).json()["secret"]
    Joining(gateway.store, gateway.config).by_provider(gateway.config.auth.oidc, KIM)

    cache = {"name": "handbook", "documents": [{"text": "Staff get 25 days."}]}
    post("/v1/document-caches", cache, key=keys["own"])
    post("/v1/document-caches/handbook/share", {"team": "vision"}, key=keys["own"])
    assert gateway.chat(key=keys["frontend"], headers=ANN, model="chat@handbook").ok
    assert gateway.chat(key=keys["imported"]).ok and gateway.chat(key=keys["admin"]).ok
    command(gateway, "keys", "suspend", "Zoë")

    usage = f"usage?from={first_day}&to={datetime.now(UTC).date()}"
    paths = [f"/admin/api/{path}" for path in (usage, f"{usage}&team=vision", "invitations", "log")]
    readings = {path: reading(gateway, keys["admin"], path) for path in paths}
    accounts = reading(gateway, keys["admin"], "/admin/api/keys")
    for account in accounts["accounts"]:
        del account["usage"]  # it is of the last 30 days
    return {
        "written": int(time.time()),
        "keys": keys,
        "links": links,
        "ids": {"invited": joined.json()["account"]},
        "team tokens": reading(gateway, keys["admin"], "/admin/api/teams")["teams"][0]["used"],
        "redis": _dump(gateway, *_STORED),
        "files": {},
        "readings": readings | {"/admin/api/keys": accounts},
    }


if __name__ == "__main__":
    snapshot.write("people", _record, SETTINGS)
