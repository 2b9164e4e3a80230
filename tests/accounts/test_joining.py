"""Who gets which account, on a real store with no gateway."""

import secrets
from contextlib import closing

import pytest
from msgspec import structs

from llm_server.accounts import sessions
from llm_server.accounts.identities import Identities
from llm_server.accounts.invitations import Invitations
from llm_server.accounts.joining import Joining, Person
from llm_server.accounts.keys import Account, Accounts
from llm_server.accounts.own_keys import MAX_OWN_KEYS, create_own_key
from llm_server.accounts.purge import purge
from llm_server.config import DAY, ServerConfig, parse_config
from llm_server.errors import GatewayError, SetupError
from llm_server.store.connection import connect

ISSUER = "https://login.example.org"
KIM = Person("1", "kim@example.org")


def settings(match_email=(), **oidc):
    oidc = {"issuer": ISSUER, "client_id": "llm"} | oidc
    return parse_config(
        {"auth": {"oidc": oidc, "match_email": match_email}, "tiers": {"staff": {}, "few": {}}}
    )


@pytest.fixture
def store(redis_url):
    with closing(
        connect(ServerConfig(redis_url=redis_url, redis_prefix=f"{secrets.token_hex(4)}:"))
    ) as store:
        yield store


def sign_in(store, person, config=None):
    config = config or settings()
    return Joining(store, config).by_provider(config.auth.oidc, person)


def in_groups(*groups):
    return structs.replace(KIM, groups=frozenset(groups))


def refusal(action, *args):
    with pytest.raises(GatewayError) as caught:
        action(*args)
    return caught.value.code


def test_account_is_known_by_issuer_and_subject_and_not_by_a_name(store):
    Accounts(store).add(Account("lee@example.org", email="lee@example.org"))
    assert sign_in(store, KIM).account.name == "kim@example.org"
    assert sign_in(store, Person("1", "married@example.org")).account.name == "kim@example.org"
    others = [
        sign_in(store, Person("2", KIM.email)),
        sign_in(store, KIM, settings(issuer="https://other.example.org")),
        sign_in(store, Person("3", "lee@example.org")),
        sign_in(store, Person("4", name="admin")),
        sign_in(store, Person("5", name="(anonymous) \n\0" + "x" * 500)),
    ]
    names = [each.account.name for each in others]
    assert [name.rpartition("#")[0] for name in names] == [
        KIM.email,
        KIM.email,
        "lee@example.org",
        "admin",
        "person",
    ]
    assert len(set(names)) == len(names)


def test_verified_address_finds_an_account_only_where_the_operator_allows_and_only_once(store):
    config = settings(match_email=["example.org"], approval=True)
    Accounts(store).add(Account("from-frontend", "few", email="Kim@example.org"))
    Accounts(store).add(Account("elsewhere", email="kim@example.com"))
    assert sign_in(store, Person("0", name=KIM.email), config).account.name != "from-frontend"
    assert sign_in(store, KIM, config).account == Account("from-frontend", "few", email="Kim@example.org")
    assert sign_in(store, Person("2", KIM.email), config).account.name != "from-frontend"
    assert sign_in(store, Person("3", "kim@example.com"), config).account.name != "elsewhere"


@pytest.mark.parametrize(
    ("person", "admitted"),
    [
        (Person("1", "kim@KIT.example"), True),
        (Person("1", "kim@else.example", groups=frozenset({"guests"})), True),
        (Person("1", groups=frozenset({"ops"})), True),
        (Person("1", name="kim@kit.example"), False),
        (Person("1", "kim@notkit.example"), False),
        (Person("1", "kit.example"), False),
        (Person("1", "kim@kit.example@else.example"), False),
        (Person("1", "kim@\N{KELVIN SIGN}it.example"), False),
    ],
)
def test_domains_and_groups_say_who_may_join(store, person, admitted):
    config = settings(allowed_domains=["kit.example"], allowed_groups=["guests"], admin_groups=["ops"])
    if admitted:
        assert sign_in(store, person, config).account.state == "active"
    else:
        assert refusal(sign_in, store, person, config) == "not_allowed"
        assert not store.redis.zcard(store.names.accounts)


def test_groups_move_an_account_only_when_they_change(store):
    config = settings(
        tier="few", group_tiers={"faculty": "staff", "all": "default"}, group_teams={"cv": "vision"}
    )

    def place(*groups):
        account = sign_in(store, in_groups(*groups), config).account
        return account.tier, account.team

    assert place("all", "faculty", "cv") == ("staff", "vision")
    Accounts(store).update(KIM.email, tier="default", team="speech")
    assert place("all", "faculty", "cv") == ("default", "speech")
    assert place() == ("few", "")


def test_admin_rights_follow_the_groups_the_settings_and_the_account(store):
    config = settings(admin_groups=["ops"], allowed_groups=["all"], approval=True)
    token = sessions.open_session(store, sign_in(store, in_groups("ops"), config).holder)

    def is_admin(config=config):
        return sessions.by_token(store, config, token).admin_key(config) is not None

    assert is_admin() and not is_admin(settings(admin_groups=["others"]))
    assert sessions.by_token(store, parse_config({}), token) is None
    Accounts(store).update(KIM.email, state="suspended")
    assert not is_admin() and refusal(sign_in, store, in_groups("ops"), config) == "account_suspended"
    Accounts(store).update(KIM.email, state="active")
    sign_in(store, in_groups("all"), config)
    assert not is_admin()
    assert refusal(sign_in, store, KIM, config) == "not_allowed"
    assert sessions.by_token(store, config, token) is None


def test_signing_in_renews_only_the_keys_that_the_person_made(store):
    config, accounts = settings(), Accounts(store)
    identity = sign_in(store, KIM).holder
    lapsed, extended = (create_own_key(store, config, identity, "")[1] for _ in range(2))
    assert lapsed.expires == identity.signed_in + 30 * DAY
    given = accounts.create(KIM.email, expires=1)[1]
    accounts.change_key(lapsed.id, expires=1)
    accounts.change_key(extended.id, expires=2**33)
    renewed = sign_in(store, KIM).holder.signed_in + 30 * DAY
    assert [accounts.key(key.id).expires for key in (lapsed, extended, given)] == [renewed, 2**33, 1]

    for _ in range(MAX_OWN_KEYS - 2):
        create_own_key(store, config, identity, "")
    assert refusal(create_own_key, store, config, identity, "") == "too_many_keys"
    assert len(accounts.keys_of(KIM.email)) == MAX_OWN_KEYS + 1


def test_two_first_sign_ins_at_once_make_one_account(store, monkeypatch):
    add = Identities.add

    def overtaken(self, identity):
        monkeypatch.setattr(Identities, "add", add)
        sign_in(store, KIM)
        return add(self, identity)

    monkeypatch.setattr(Identities, "add", overtaken)
    account = sign_in(store, KIM).account
    assert store.redis.zrange(store.names.accounts, 0, -1) == [account.name.encode()]


def test_access_by_an_invitation_ends_on_its_date_unless_the_operator_extends_it(store):
    config, identities, now = settings(), Identities(store), store.redis.time()[0]
    joining, invitations = Joining(store, config), Invitations(store, config)
    secret, _ = invitations.create(uses=1, expires=now + 9 * DAY, tier="few", access_until=now + DAY)
    session, link = joining.by_invitation(secret, " Ada \t Love\N{ZERO WIDTH NON-JOINER}lace ")
    assert session.account.name.startswith("Ada Lovelace#")
    assert create_own_key(store, config, session.holder, "")[1].expires == now + DAY

    token = sessions.open_session(store, session.holder)
    identities.save(structs.replace(session.holder, access_until=now - 1))
    assert sessions.by_token(store, config, token) is None
    assert refusal(joining.by_link, link) == "access_ended"
    assert refusal(joining.by_link, identities.new_link(session.account.name)[0]) == "access_ended"
    assert joining.by_link(identities.new_link(session.account.name, now + DAY)[0]).account == session.account
    assert refusal(joining.by_link, link) == "unknown_link"


def test_deleting_an_account_deletes_its_ways_in(store, tmp_path):
    config = structs.replace(settings(), server=ServerConfig(data_dir=str(tmp_path)))
    token = sessions.open_session(store, sign_in(store, KIM).holder)
    link, _ = Identities(store).new_link(KIM.email)
    purge(store, config, KIM.email)
    names = store.names
    assert not [
        k
        for name in (names.identity, names.account_identities, names.session)
        for k in store.redis.keys(name + "*")
    ]
    assert sign_in(store, KIM).account.name == KIM.email
    assert sessions.by_token(store, config, token) is None
    assert refusal(Joining(store, config).by_link, link) == "unknown_link"


@pytest.mark.parametrize(
    ("oidc", "says"),
    [
        ({"issuer": "http://login.example.org"}, "issuer must look like https"),
        ({"issuer": f"{ISSUER}/.well-known/openid-configuration"}, "must end before"),
        ({"scopes": ["email"]}, "openid"),
        ({"allowed_domains": ["@example.org"]}, "is not a domain"),
        ({"group_tiers": {"a": "gone"}}, r"no \[tiers.gone\]"),
    ],
)
def test_wrong_settings_are_refused_by_name(oidc, says):
    with pytest.raises(SetupError, match=f"auth.oidc.*{says}"):
        settings(**oidc)
