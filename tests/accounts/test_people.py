"""The people behind a frontend's key."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from joserfc import jwt
from joserfc.jwk import OctKey

from llm_server.accounts.callers import Callers
from llm_server.accounts.keys import Account, Accounts
from llm_server.accounts.people import person_in
from llm_server.accounts.purge import purge
from llm_server.accounts.teams import Team, Teams
from llm_server.config import ServerConfig, parse_config
from llm_server.errors import GatewayError
from llm_server.store.connection import connect
from tests.support.parts import wait_until

SECRET = "s" * 32


class Frontend:
    """A frontend's key in a store of its own, with no gateway."""

    def __init__(self, store):
        self.store, self.accounts = store, Accounts(store)
        Teams(store).add(Team("course", 3))
        self.key = self.accounts.create("webui", frontend=True, tier="one", team="course", models=["chat"])[0]
        self.configure()

    def configure(self, **auth):
        self.config = parse_config({"auth": auth, "tiers": {"one": {"requests_per_minute": 1}}})

    def call(self, key=None, count=False, **headers):
        environ = {f"HTTP_X_{name.upper()}": value for name, value in headers.items()}
        person = person_in(environ, self.config.auth)
        return Callers(self.store, self.config).by_key(key or self.key, count=count, person=person)

    def name(self, user, key=None):
        return self.call(key, end_user=user).account.name

    def refusal(self, **headers):
        with pytest.raises(GatewayError) as raised:
            self.call(**headers)
        return raised.value.status, raised.value.code


@pytest.fixture
def frontend(redis_url):
    store = connect(ServerConfig(redis_url=redis_url, redis_prefix=f"p{secrets.token_hex(4)}:"))
    yield Frontend(store)
    store.close()


def token(secret=SECRET, **claims):
    usual = {"sub": "7", "email": "Ann@example.org", "iss": "open-webui", "exp": int(time.time()) + 300}
    return jwt.encode({"alg": "HS256"}, usual | claims, OctKey.import_key(secret))


def test_person_gets_the_frontends_settings_and_limits_of_their_own(frontend):
    ann = frontend.call(openwebui_user_email="Ann@Example.org", openwebui_user_id="7", count=True)
    account = ann.account
    assert (account.name, account.tier, account.models) == ("webui/ann@example.org", "one", ("chat",))
    assert (ann.team.weight, ann.key.role, ann.over_limit) == (3, "user", False)
    assert frontend.call(openwebui_user_jwt=token(), count=True).over_limit
    for headers, name in (({"openwebui_user_id": "8"}, "webui/8"), ({}, "webui")):
        other = frontend.call(count=True, **headers)
        assert (other.account.name, other.over_limit) == (name, False)
    assert frontend.name("Zoë".encode().decode("latin-1")) == "webui/Zoë"


def test_known_person_takes_one_script(frontend):
    frontend.name("ann")
    with mock.patch.object(
        frontend.store.redis, "execute_command", wraps=frontend.store.redis.execute_command
    ) as sent:
        frontend.name("ann")
    assert [call.args[0] for call in sent.call_args_list] in (["FCALL"], ["FCALL", "FUNCTION", "EVAL"])


def test_frontend_reaches_no_account_that_it_was_not_given(frontend):
    accounts = frontend.accounts
    accounts.add(Account("boss", email="boss@example.org"))
    accounts.add(Account("webui/taken"))
    other = accounts.create("other", frontend=True)[0]
    assert frontend.name("boss") == "webui/boss"
    assert frontend.name("boss@example.org") == "webui/boss@example.org"
    assert frontend.name("boss@example.org", other) == "other/boss@example.org"
    assert frontend.name("taken") == frontend.name("taken") != "webui/taken"
    assert len({frontend.name("x" * 200 + end) for end in "aba"}) == 2

    with accounts.deleting("webui/boss"):
        pass
    accounts.add(Account("webui/boss"))
    assert frontend.name("boss") != "webui/boss"
    assert frontend.name("boss", accounts.create("plain")[0]) == "plain"


def test_later_frontend_of_the_same_name_reaches_none_of_a_purged_ones_people(frontend, tmp_path):
    ann = frontend.name("ann")
    purge(frontend.store, parse_config({"server": {"data_dir": str(tmp_path)}}), "webui")
    later = frontend.accounts.create("webui", frontend=True)[0]
    assert frontend.name("ann", later) != ann and frontend.accounts.account(ann).frontend == ""


def test_address_finds_one_account_only_in_the_listed_domains(frontend):
    accounts = frontend.accounts
    accounts.create("boss", role="admin")
    accounts.update("boss", email="boss@example.org")
    accounts.add(Account("guest", email="guest@sub.example.org"))
    frontend.configure(match_email=["Example.org"])
    boss = frontend.call(end_user="BOSS@example.org")
    assert (boss.account.name, boss.account.tier, boss.key.role) == ("boss", "default", "user")
    assert frontend.name("guest@sub.example.org") == "webui/guest@sub.example.org"
    other = accounts.create("other", frontend=True)[0]
    assert frontend.name("new@example.org") == frontend.name("new@example.org", other) == "new@example.org"
    assert accounts.by_email("new@example.org").team == "course"
    frontend.configure()
    assert frontend.name("boss@example.org") == "webui/boss@example.org"


def test_first_requests_at_once_make_one_account_and_the_number_is_bounded(frontend):
    frontend.configure(max_frontend_accounts=3)
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(frontend.name, "abc" * 4)) == {"webui/a", "webui/b", "webui/c"}
    assert frontend.refusal(end_user="d") == (403, "too_many_accounts")
    assert frontend.name("a") == "webui/a"
    with frontend.accounts.deleting("webui/a"):
        pass
    assert frontend.name("d") == "webui/d"


def test_suspension_holds_for_a_person_and_for_all_of_a_frontend(frontend):
    accounts = frontend.accounts
    accounts.add(Account("keyless", email="k@example.org"))
    frontend.configure(match_email=["example.org"])
    names = [frontend.name(user) for user in ("ann", "bob", "k@example.org")]
    accounts.suspend("webui/ann")
    assert frontend.refusal(end_user="ann") == (403, "account_suspended")
    assert accounts.without_keys(names) == {"webui/ann"}
    accounts.suspend("webui")
    for user in ("bob", "newcomer"):
        assert frontend.refusal(end_user=user) == (403, "account_suspended")
    assert accounts.without_keys(names) == set(names)
    assert accounts.people_of("webui") == ["webui/ann", "webui/bob"]


def test_with_a_secret_only_a_good_token_names_a_person(frontend, monkeypatch):
    frontend.configure(frontend_jwt_secret_env="WEBUI_SECRET")
    assert frontend.refusal(openwebui_user_jwt=token()) == (401, "invalid_user")
    monkeypatch.setenv("WEBUI_SECRET", SECRET)
    unsigned = "eyJhbGciOiJub25lIn0." + token().split(".")[1] + "."
    for bad in (
        token("t" * 32),
        token(exp=1),
        token(iss="else"),
        unsigned,
        "a.b",
        "é.é.é",
        "W10" + token()[36:],
    ):
        assert frontend.refusal(openwebui_user_jwt=bad) == (401, "invalid_user")
    assert frontend.refusal(openwebui_user_email="ann@example.org") == (401, "invalid_user")
    assert frontend.accounts.people_of("webui") == []
    assert frontend.call(openwebui_user_jwt=token()).account.name == "webui/ann@example.org"


def test_people_have_private_caches_and_other_keys_headers_mean_only_user(gateway):
    def cache(key, user=None, **fields):
        reply = gateway.chat(key=key, headers=user and {"x-end-user": user}, temperature=0, **fields)
        return reply.headers["x-cache"]

    name = secrets.token_hex(4)
    key = gateway.new_key(name, frontend=True)
    assert [cache(key, user) for user in ("ann", "bob", "ann", None)] == ["miss", "miss", "hit", "miss"]
    own = gateway.get("/stats/me", key=key, headers={"x-end-user": "ann"}).json()
    assert (own["account"], own["total"]["requests"]) == (f"{name}/ann", 2)
    as_admin = {"x-end-user": "ann", "x-openwebui-user-role": "admin"}
    assert gateway.get("/admin/api/keys", key=key, headers=as_admin).status_code == 403

    assert [cache(gateway.key, user) for user in ("ann", "bob")] == ["miss", "miss"]
    assert gateway.chat(temperature=0, user="ann").headers["x-cache"] == "hit"
    assert gateway.chat(headers={"x-openwebui-user-jwt": "junk"}).ok
    assert gateway.get("/stats/me", headers={"x-end-user": "ann"}).json()["total"]["requests"] == 4


def test_revoking_a_frontends_key_ends_its_peoples_requests_and_no_others(gateway):
    key = gateway.new_key(frontend=True)
    gateway.engine.hold()
    with ThreadPoolExecutor(4) as pool:
        try:
            theirs = [pool.submit(gateway.chat, key=key, headers={"x-end-user": user}) for user in "abc"]
            wait_until(lambda: gateway.waiting() == 1)
            other = pool.submit(gateway.chat)
            wait_until(lambda: gateway.waiting() == 2)
            gateway.accounts.revoke(key)
            assert [each.result().status_code for each in theirs] == [401] * 3
        finally:
            gateway.engine.release()
        assert other.result().ok
