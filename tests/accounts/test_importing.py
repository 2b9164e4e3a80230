"""Accounts and keys from a CSV."""

import hashlib
from datetime import UTC, datetime

import pytest

from llm_server.accounts.importing import Import
from llm_server.accounts.management import Management
from llm_server.accounts.teams import Team
from llm_server.config import parse_config
from llm_server.errors import GatewayError

CLEAN = """name,email,tier,team,expires
Zoë Müller,zoe@example.org,staff,lab,2999-01-31
"Lee, Ann",,,,
,bob@example.org,,lab,
"""
OLD_KEY = "sk-kept_from-elsewhere1"
HASH = hashlib.sha256(OLD_KEY.encode()).hexdigest()


@pytest.fixture
def office(limited):
    made = limited(staff={})
    made.logged = []
    config = parse_config({"tiers": {"staff": {}}, "models": {"chat": {}, "code": {}}})
    made.management = Management(made.queue.store, config, lambda *entry: made.logged.append(entry))
    made.management.teams.add(Team("lab"))
    made.plan = lambda text: Import(made.management, text.encode() if isinstance(text, str) else text)
    return made


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace(",", "\t").replace("Lee\t", "Lee,").encode("utf-16"),
        "sep=;\nClass list;;;;\n;;;;\n" + CLEAN.replace(",", ";").replace("Lee;", "Lee,") + ";;;;\n\n",
        CLEAN.replace("name,email", "Full Name , E-mail").replace("staff", " Staff\N{NO-BREAK SPACE}"),
        CLEAN.replace("ë", "e\N{COMBINING DIAERESIS}").replace("2999-01-31", "1/31/2999"),
        CLEAN.replace("2999-01-31", "31.01.2999 0:00").replace(",,,,", ""),
        CLEAN.replace("2999-01-31", "31-Jan-2999").replace(" ", "\N{NO-BREAK SPACE}"),
    ],
    ids=["clean", "windows", "ansi", "unicode text", "titles", "typed", "mac", "german", "pasted"],
)
def test_file_as_it_is_really_saved_gives_the_same_accounts(office, data):
    callers = [office.look(row.secret) for row in office.plan(data).apply()]
    assert [(c.account.name, c.account.tier, c.account.team, c.key.expires) for c in callers] == [
        ("Zoë Müller", "staff", "lab", datetime(2999, 1, 31, tzinfo=UTC).timestamp()),
        ("Lee, Ann", "default", "", 0),
        ("bob@example.org", "default", "lab", 0),
    ]
    assert office.accounts.by_email("zoe@example.org").name == "Zoë Müller"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["Иван", "Яна", "李明", "Łukasz Żak", "Nguyễn", "Ζωή", "ÉÉÉÉÉÉ ±±±±±±±±"])
def test_unicode_is_read_as_it_is_however_unlikely_it_looks(office, name, encoding):
    plan = office.plan(f"name,email\n{name},u931@example.org\n".encode(encoding))
    assert ([row.account for row in plan.rows], plan.notes) == ([name], [])


def test_each_bad_row_is_named_and_nothing_is_stored(office):
    taken = office.accounts.create("old")[0]
    rows = {
        "good,good@example.org": None,
        "a,,gold": "no tier 'gold'",
        "b,,,other": "no team 'other'",
        "c,not an address": "is not an address",
        "good": "also in row 2",
        "d,GOOD@example.org": "also in row 2",
        ",,staff": "no name",
        "---": "no letter or digit",
        "j\N{ZERO WIDTH SPACE}": "invisible U+200B",
        "e,,,,01/02/2999": "the day or the month",
        "f,,,,2001-01-01": "is past",
        "g,,,,,sk-1234": "16 to 1,000",
        f"h,,,,,{HASH}": "looks like a SHA-256",
        f"i,,,,,{taken}": "belongs to the account 'old'",
        "old,,staff": "exists already, and differs in its tier",
        "Lee, Ann,,,,,x": "more cells than the heading",
    }
    with pytest.raises(GatewayError) as refusal:
        office.plan("\n".join(["name,email,tier,team,expires,key", *rows]))
    verdict, *lines = refusal.value.message.splitlines()
    assert verdict == "Nothing was imported. Bad rows: 15 of 16."
    for number, (line, expected) in enumerate(zip(lines, [*rows.values()][1:], strict=True), 3):
        assert line.startswith(f"Row {number}: ") and expected in line
    assert taken not in refusal.value.message and "sk-1234" not in refusal.value.message
    assert (office.accounts.account("good"), office.logged) == (None, [])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no heading"),
        (b"ann,ann@example.org\n", "no heading"),
        (b"name\n", "no rows"),
        (b"name,tier,Tier\nann,,\n", "Two columns"),
        (b'name,note\nann,"open\nbob,x\n', "Row 2 cannot be read"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x81\x8d", "not text"),
        (b"name\n" + b"a\n" * 20_001, "more than 20,000 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_that_cannot_be_read_says_why(office, data, cause):
    with pytest.raises(GatewayError, match=cause):
        office.plan(data)


def test_litellms_keys_go_on_working_and_a_second_import_changes_nothing(office):
    export = (
        "token,key_name,key_alias,spend,user_id,models,expires,blocked,team_alias\n"
        f'{HASH},sk-...ere1,laptop,1.5,ann,"{{chat,code}}",2999-01-31 10:00:00.123,,lab\n'
        f'{"a" * 64},,old,0,ann,"{{code,chat}}",2001-01-01 00:00:00,f,lab\n'
        f"{'b' * 64},,stolen,0,eve,{{}},,t,\n"
        f"{'c' * 64},,robot,0,,{{all-proxy-models}},,,\n"
    )
    planned = office.plan(export)
    assert planned.notes == [
        "These columns were not used: 'spend'.",
        "These rows are blocked, and were left out: 4.",
    ]
    assert [(row.account, row.key, row.secret) for row in planned.apply()] == [
        (name, "imported", "") for name in ("ann", "ann", "robot")
    ]
    ann = office.look(OLD_KEY)
    assert (ann.account.models, ann.team.name, ann.key.hint, ann.key.name) == (
        ("chat", "code"),
        "lab",
        "ere1",
        "laptop",
    )
    before = office.accounts.list()
    assert {row.key for row in office.plan(export).apply()} == {"exists"}
    assert [row.key for row in office.plan(f"name,key\nann,{OLD_KEY}\nrobot,").apply()] == ["exists", "none"]
    assert office.accounts.list() == before
    assert office.logged == [("import_accounts", "", "new accounts 2, imported keys 3: ann, robot")]
