"""`teams`, and the commands of `keys` for many people."""

import csv
import json
import secrets

import pytest
from click.testing import CliRunner

from llm_server.accounts.callers import Callers
from llm_server.accounts.keys import Account, Accounts
from llm_server.accounts.people import Person
from llm_server.cli import main
from llm_server.config import load_config
from llm_server.store.connection import connect
from llm_server.usage import audit


@pytest.fixture
def run(tmp_path, redis_url):
    file = tmp_path / "settings.toml"
    server = f'redis_url = "{redis_url}"\nredis_prefix = "c{secrets.token_hex(4)}:"\ndata_dir = "."'
    file.write_text(f'[server]\n{server}\n[auth]\nmatch_email = ["example.org"]\n[tiers.gold]\n')

    def run(*words, status=0, input=None):
        result = CliRunner().invoke(main, [*words, "--config", str(file)], input=input)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout.strip()

    config = load_config(file)
    run.store = connect(config.server)
    run.callers = Callers(run.store, config)
    yield run
    run.store.close()


def logged(run):
    actions = audit.actions(run.store, 0, 100)[0][::-1]
    assert {each.account for each in actions} == {audit.COMMAND_LINE}
    return [(each.action, each.target, each.detail) for each in actions]


def test_team_is_made_changed_listed_and_deleted(run):
    run("teams", "create", "lab", "--weight", "2")
    assert "exists already" in run("teams", "create", "lab", status=1)
    assert "A weight is" in run("teams", "update", "lab", "--weight", "nan", status=1)
    assert "no team 'lav'. The teams are: lab" in run("keys", "create", "ann", "--team", "lav", status=1)
    run("keys", "create", "ann", "--team", "lab")
    run("teams", "update", "lab", "--budget", "5000", "--period", "day")
    assert run("teams", "list").splitlines()[1].split() == ["lab", "2", "1", "5000", "day", "0"]
    run("teams", "delete", "lab")
    assert json.loads(run("teams", "list", "--json")) == []
    assert [each["team"] for each in json.loads(run("keys", "list", "--json"))] == [""]
    assert logged(run)[2] == ("change_team", "lab", "weight 2, 5000 tokens a day (was weight 2, no budget)")


def test_frontend_is_changed_with_its_people_and_stays_one_when_rotated(run):
    run("keys", "create", "webui", "--frontend")
    key = run("keys", "rotate", "webui")
    run("keys", "create", "boss", "--email", "boss@example.org")
    assert "belongs to the account 'boss'" in run(
        "keys", "update", "webui", "--email", "Boss@example.org", status=1
    )
    for user in ("ann", "boss@example.org"):
        run.callers.by_key(key, count=False, person=Person(user))
    run("keys", "update", "webui", "--tier", "gold", "--people")
    tiers = {each["name"]: each["tier"] for each in json.loads(run("keys", "accounts", "--json"))}
    assert tiers == {"boss": "default", "webui": "gold", "webui/ann": "gold"}


def test_approval_lets_in_all_or_none_and_undoes_no_suspension(run):
    accounts, states = Accounts(run.store), {"new": "pending", "banned": "suspended"}
    for name, state in states.items():
        accounts.add(Account(name, state=state))
    for other in ("banned", "misspelt"):
        run("keys", "approve", "new", other, status=1)
    assert {name: accounts.account(name).state for name in states} == states


def test_every_action_on_an_account_is_in_the_log(run):
    (row,) = csv.DictReader(run("keys", "import", "-", input="name,expires\n=ann,2999-01-01\n").splitlines())
    assert row["account"] == "'=ann"
    key = run.callers.by_key(row["key"], count=False).key.id
    Accounts(run.store).add(Account("new", state="pending"))
    assert run("keys", "accounts", "--state", "pending").splitlines()[1].split()[:2] == ["new", "pending"]
    run("keys", "approve", "new")
    run("keys", "extend", "=ann", "--expires", "never")
    run("keys", "update", "=ann", "--tier", "gold")
    for verb in ("suspend", "resume", "revoke", "purge"):
        run("keys", verb, "=ann")
    assert logged(run) == [
        ("import_accounts", "", "new accounts 1, new keys 1: =ann"),
        ("approve_account", "new", ""),
        ("extend_key", "=ann", f"user key {key}, expires never (was 2999-01-01T00:00Z)"),
        ("change_account", "=ann", "tier gold (was default)"),
        ("suspend_account", "=ann", ""),
        ("resume_account", "=ann", ""),
        ("revoke_key", "=ann", f"user key {key}"),
        ("purge_account", "=ann", ""),
    ]
