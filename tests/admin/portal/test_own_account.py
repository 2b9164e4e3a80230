"""Invitations and /account/api, over HTTP."""

import json
import secrets
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest
from click.testing import CliRunner

from llm_server.accounts.identities import Identities
from llm_server.accounts.invitations import Invitations
from llm_server.accounts.joining import Joining
from llm_server.accounts.teams import Team, Teams
from llm_server.backup import archive, writing
from llm_server.backup.restoring import restore_backup
from llm_server.cli import main
from llm_server.store.connection import connect

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


class Visitor:
    """Calls /account/api as the browser that got `reply` would."""

    def __init__(self, gateway, reply):
        assert reply.status_code == 200, reply.text
        self.gateway, self.cookies, self.who = gateway, reply.cookies, reply.json()

    def call(self, method, path, body=None, headers=None):
        headers = {"x-csrf-token": self.who["csrf_token"]} if headers is None else headers
        return self.gateway.request(
            method, f"/account/api/{path}", key="", json=body, cookies=self.cookies, headers=headers
        )


def secret_of(link):
    return link.strip().partition("=")[2]


def invite(admin, **terms):
    made = admin.call("POST", "invitations", terms)
    assert made.status_code == 201, made.text
    return made.json()


def join(gateway, invitation, name="Ada"):
    return gateway.post(
        "/account/api/join", {"invitation": secret_of(invitation["link"]), "name": name}, key=""
    )


def sign_in(gateway, **body):
    return gateway.post("/account/api/session", body, key="")


def code(reply):
    return reply.json()["error"]["code"]


@pytest.fixture
def ada(gateway, admin):
    return Visitor(gateway, join(gateway, invite(admin)))


def test_class_of_200_joins_from_one_address_and_not_one_more(gateway, admin):
    Teams(gateway.store).add(Team(team := f"class-{secrets.token_hex(4)}"))
    invitation = invite(admin, uses=200, team=team)

    def student(_):
        reply = join(gateway, invitation, "Same Name")
        return Visitor(gateway, reply).call("POST", "keys", {}) if reply.ok else reply

    with ThreadPoolExecutor(24) as pool:
        replies = list(pool.map(student, range(210)))
    assert Counter(reply.status_code for reply in replies) == {201: 200, 410: 10}
    assert len(Teams(gateway.store).members(team)) == 200
    assert gateway.chat(key=next(reply for reply in replies if reply.ok).json()["secret"]).ok
    assert [each["used"] for each in admin.get("invitations")["invitations"] if each["team"] == team] == [200]


def test_invitation_that_cannot_be_used_says_why_and_loses_no_place(gateway, admin):
    invitation, revoked = invite(admin), invite(admin)
    for name in ("", " ", "x" * 81, "a\0b", "(anonymous) 1"):
        assert join(gateway, invitation, name).json()["error"]["param"] == "name"
    assert code(join(gateway, {"link": invitation["link"][:-1]})) == "unknown_invitation"
    assert join(gateway, invitation).ok and code(join(gateway, invitation)) == "invitation_used_up"
    assert admin.call("DELETE", f"invitations/{revoked['id']}").ok
    assert code(join(gateway, revoked)) == "unknown_invitation"
    invitations, now = Invitations(gateway.store, gateway.config), gateway.store.redis.time()[0]
    for expires, why in ((now - 1, "invitation_expired"), (1, "unknown_invitation")):  # old ones are dropped
        secret, _ = invitations.create(uses=1, expires=expires, tier="default")
        assert code(join(gateway, {"link": f"={secret}"})) == why
    for terms in ({"tier": "gone"}, {"team": "gone"}, {"uses": 0}, {"note": "a\nb"}, {"expires_in_days": 0}):
        assert admin.call("POST", "invitations", terms).json()["error"]["param"] == next(iter(terms))
    assert admin.actions()[2] == ("revoke_invitation", revoked["id"])
    Teams(gateway.store).add(Team(team := f"gone-{secrets.token_hex(4)}"))
    orphaned = invite(admin, team=team)
    Teams(gateway.store).delete(team)
    assert code(join(gateway, orphaned)) == "unknown_team"


def test_person_changes_only_their_own_keys(gateway, admin, ada):
    made = ada.call("POST", "keys", {"name": "laptop"}).json()
    _, powerful = gateway.accounts.create(ada.who["account"], role="admin")
    assert ada.call("PATCH", f"keys/{made['id']}", {"name": "desk"}).json()["name"] == "desk"
    for method in ("PATCH", "DELETE"):
        assert ada.call(method, f"keys/{admin.record.id}", {}).status_code == 404
        assert code(ada.call(method, f"keys/{powerful.id}", {})) == "operator_key"
        assert code(ada.call(method, f"keys/{made['id']}", {}, headers={})) == "csrf_token"
    assert ada.call("POST", "keys", {"role": "admin"}).status_code == 400
    assert made["secret"] not in ada.call("GET", "keys").text
    assert ada.call("DELETE", f"keys/{made['id']}").ok and gateway.chat(key=made["secret"]).status_code == 401


def test_key_shows_its_account_but_makes_no_key_and_opens_no_admin_page(gateway, ada):
    by_key = Visitor(gateway, sign_in(gateway, key=gateway.key))
    assert by_key.call("GET", "usage").json()["account"] == by_key.who["account"]
    assert [code(by_key.call("POST", path, {})) for path in ("keys", "link")] == ["sign_in_required"] * 2
    assert code(gateway.post("/account/api/keys", {})) == "sign_in_required"
    for visitor in (by_key, ada):
        moved = {"llm_server_session": visitor.cookies["llm_server_account"]}
        assert gateway.get("/admin/api/log", key="", cookies=moved).status_code == 401
    onlooker = gateway.new_key(role="read-only")
    assert code(gateway.post("/account/api/chat", CHAT, key=onlooker)) == "read_only_key"


def test_other_sites_and_strangers_get_nothing(gateway, ada):
    for method, path in (("GET", "session"), ("GET", "usage"), ("GET", "keys"), ("POST", "chat")):
        reply = gateway.request(
            method, f"/account/api/{path}", key="", headers={"origin": "https://else.example"}
        )
        assert reply.status_code == 401 and "access-control-allow-origin" not in reply.headers
    form = json.dumps({"link": secret_of(ada.who["link"])})
    assert gateway.request("POST", "/account/api/session", key="", data=form).status_code == 415
    assert code(gateway.post("/account/api/oidc-start", {}, key="")) == "no_provider"


def test_errors_are_ones_own_and_name_no_engine(gateway, ada):
    key = ada.call("POST", "keys", {}).json()["secret"]
    assert gateway.chat(temperature=9).status_code == 400
    mine = gateway.chat(key=key, model="none-such")
    chat = ada.call("POST", "chat", CHAT)
    assert '"done"' in chat.text and '"prompt",' not in chat.text
    usage = ada.call("GET", "usage")
    (error,) = usage.json()["errors"]
    assert (error["request"], error["code"]) == (mine.headers["x-request-id"], code(mine))
    assert not error.keys() & {"reason", "backend", "engine"} and usage.json()["total"]["requests"] == 2


def test_chat_counts_against_the_teams_budget(gateway, admin):
    teams = Teams(gateway.store)
    teams.add(Team(team := f"lab-{secrets.token_hex(4)}", budget=10_000))
    member = Visitor(gateway, join(gateway, invite(admin, team=team)))
    assert '"done"' in member.call("POST", "chat", CHAT).text
    usage = member.call("GET", "usage").json()
    assert (
        usage["team_budget"]["used"]
        == usage["total"]["prompt_tokens"] + usage["total"]["completion_tokens"]
        > 0
    )
    teams.update(team, budget=1)
    assert member.call("POST", "chat", CHAT).status_code == 429


def test_access_that_is_shortened_shortens_the_persons_keys(admin, ada):
    key = ada.call("POST", "keys", {}).json()
    link = admin.call("POST", "sign-in-links", {"name": ada.who["account"], "access_days": 1}).json()
    assert admin.gateway.accounts.key(key["id"]).expires == link["access_until"] < key["expires"]


def test_suspended_account_can_do_nothing_here_or_as_an_admin(gateway, admin, ada):
    gateway.accounts.update(ada.who["account"], state="suspended")
    gateway.accounts.update(admin.name, state="suspended")
    replies = [ada.call("POST", "keys", {}), ada.call("POST", "chat", CHAT), admin.call("GET", "log")]
    replies.append(sign_in(gateway, link=secret_of(ada.who["link"])))
    assert [code(reply) for reply in replies] == ["account_suspended"] * 4


def test_new_link_ends_the_old_one_and_its_sessions(gateway, admin, ada):
    again = Visitor(gateway, ada.call("POST", "link"))
    assert ada.call("GET", "keys").status_code == 401 and again.call("GET", "keys").ok
    given = admin.call("POST", "sign-in-links", {"name": ada.who["account"]}).json()
    links = [secret_of(each["link"]) for each in (ada.who, again.who, given)]
    assert [sign_in(gateway, link=link).status_code for link in links] == [401, 401, 200]
    assert admin.call("POST", "sign-in-links", {"name": "nobody"}).status_code == 404
    stored = b"".join(
        map(gateway.store.redis.get, gateway.store.redis.keys(gateway.store.names.identity + "*"))
    )
    assert stored and links[2] not in stored.decode() + gateway.logs()


def test_commands_make_list_and_revoke_and_are_logged(gateway, admin):
    def run(*words, status=0):
        done = CliRunner().invoke(main, ["invitations", *words, "--config", str(gateway.file)])
        assert done.exit_code == status, done.output
        return done.stdout if status == 0 else done.stderr

    link = run(
        *shlex.split("create --uses 3 --note 'CS 101' --access-until 90d --url https://x.example/llm/")
    )
    assert link.startswith("https://x.example/llm/account#invite=")
    name = join(gateway, {"link": link}).json()["account"]
    (listed,) = [each for each in json.loads(run("list", "--json")) if each["note"] == "CS 101"]
    assert f"{listed['id']}  1/3" in run("list")
    assert sign_in(gateway, link=secret_of(run("link", name))).json()["account"] == name
    run("revoke", listed["id"])
    assert code(join(gateway, {"link": link})) == "unknown_invitation"
    logged = [each["action"] for each in admin.get("log", limit=4)["actions"]]
    assert logged == ["revoke_invitation", "create_sign_in_link", "join", "create_invitation"]
    assert "--access-until" in run("create", "--access-until", "soon", status=1)
    assert "must expire" in run("create", "--expires", "never", status=1)
    assert "--url" in run("create", "--url", "x.example", status=1)


def test_links_and_counts_of_uses_outlast_a_backup(redis_url, gateway, tmp_path):
    def place():
        name = secrets.token_hex(4)
        server = msgspec.structs.replace(
            gateway.config.server, redis_prefix=f"{name}:", data_dir=str(tmp_path / name)
        )
        return msgspec.structs.replace(gateway.config, server=server)

    old, new = place(), place()
    with closing(connect(old.server)) as source, closing(connect(new.server)) as target:
        secret, invitation = Invitations(source, old).create(uses=2, expires=2**33, tier="default")
        session, link = Joining(source, old).by_invitation(secret, "Ada")
        writing.write_backup(source, old, tmp_path / "backup.zip")
        with archive.open_verified(tmp_path / "backup.zip") as opened:
            restore_backup(target, new, opened)
        assert Joining(target, new).by_link(link).account == session.account
        assert len(Identities(target).of(session.account.name)) == 1
        assert Invitations(target, new).list() == [(invitation, 1)]
