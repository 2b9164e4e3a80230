import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from llm_server.cli import main
from llm_server.commands.keys import parse_expiry
from llm_server.errors import SetupError
from llm_server.store.connection import StoreError
from tests.support.parts import redis_server
from tests.support.serving import llm_server


@pytest.fixture
def keys(tmp_path):
    with redis_server(tmp_path / "redis") as redis:
        (tmp_path / "settings.toml").write_text(
            f'[server]\nredis_url = "{redis.url}"\ndata_dir = "."\n[tiers.gold]\n'
            '[models.chat]\naliases = ["gpt-4o", "*"]\n[models.code]\n'
        )

        def run(*words, status=0):
            result = CliRunner().invoke(main, ["keys", *words, "--config", str(tmp_path / "settings.toml")])
            assert result.exit_code == status, result.output
            return result.stderr if status else result.stdout

        yield run


def listed(keys, *columns):
    return sorted(tuple(row[name] for name in columns) for row in json.loads(keys("list", "--json")))


def test_create_prints_only_the_key_and_list_never_shows_it(keys):
    printed = keys("create", "ann", "--tier", "gold", "--models", "gpt-4o, code", "--expires", "2999-01-31")
    assert re.fullmatch(r"sk-\w+\n", printed)
    keys("create", "ops", "--admin")
    keys("create", "watch", "--admin", "--read-only")
    assert listed(keys, "account", "role", "tier", "models", "expires") == [
        ("ann", "user", "gold", ["chat", "code"], datetime(2999, 1, 31, tzinfo=UTC).timestamp()),
        ("ops", "admin", "default", [], None),
        ("watch", "read-only", "default", [], None),
    ]
    assert re.search(r"ann +user +gold +chat,code .* 2999-01-31T00:00:00Z", table := keys("list"))
    assert "never" in table and printed.strip() not in table


def test_update_changes_only_what_it_is_given(keys):
    keys("create", "ann", "--models", "code")
    keys("update", "ann", "--tier", "gold")
    assert listed(keys, "tier", "models") == [("gold", ["code"])]
    keys("update", "ann", "--models", "*")
    assert listed(keys, "tier", "models") == [("gold", [])]


def test_revoke_keeps_the_account_and_purge_does_not(keys):
    keys("revoke", keys("create", "ann", "--tier", "gold").strip())
    assert listed(keys, "id") == []
    keys("create", "ann")
    assert listed(keys, "tier") == [("gold",)]
    keys("purge", "ann")
    keys("create", "ann")
    assert listed(keys, "tier") == [("default",)]


def test_purge_that_was_cut_short_can_be_run_again(keys, monkeypatch):
    keys("create", "ann")
    erase = Mock(side_effect=[StoreError("gone away"), None])
    monkeypatch.setattr("llm_server.accounts.purge.purge_records", erase)
    assert "gone away" in keys("purge", "ann", status=1)
    assert listed(keys, "id") == []
    keys("purge", "ann")
    assert erase.call_count == 2
    assert "does not exist" in keys("purge", "ann", status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["create", "ann", "--tier", "glod"], "no tier 'glod'. The settings have: gold, default"),
        (["create", "ann", "--models", "chta"], "no model 'chta'"),
        (["create", "ann", "--models", ""], "no model ''"),
        (["create", " "], "A name has"),
        (["update", "nobody", "--tier", "gold"], "'nobody' does not exist"),
        (["rotate", "nobody"], "does not exist"),
        (["revoke", "Zo\udceb"], "not valid text"),
    ],
)
def test_mistake_is_named_and_changes_nothing(keys, words, message):
    assert message in keys(*words, status=1)
    assert listed(keys, "id") == []


def test_expired_key_is_not_replaced_by_another_dead_one(keys, monkeypatch):
    keys("create", "ann", "--expires", "1h")
    before, later = listed(keys, "id"), time.time() + 7200
    monkeypatch.setattr("llm_server.commands.keys.time", SimpleNamespace(time=lambda: later))
    assert "has expired" in keys("rotate", "ann", status=1)
    assert listed(keys, "id") == before


def test_admin_key_is_written_once_follows_rotation_and_is_not_revived(keys, tmp_path):
    file = tmp_path / "admin.key"
    keys("first-admin")
    first = file.read_text()
    keys("first-admin")
    assert file.read_text() == first

    rotated = keys("rotate", "admin")
    assert file.read_text() == rotated != first

    keys("create", "ops", "--admin")
    keys("revoke", "admin")
    keys("first-admin")
    assert listed(keys, "account") == [("ops",)]
    file.unlink()
    keys("first-admin")
    assert listed(keys, "account") == [("admin",), ("ops",)]


@pytest.mark.slow
def test_commands_take_turns_at_the_embedded_redis_when_serve_is_not_running(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: llm_server("keys", "create", name, "--data-dir", tmp_path), "abc"))
    rows = json.loads(llm_server("keys", "list", "--json", "--data-dir", tmp_path).stdout)
    assert [row["account"] for row in rows] == ["a", "b", "c"]
    assert not (tmp_path / "redis" / "redis.sock").exists()


NOW = datetime(2030, 1, 1, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "hours"), [("12h", 12), (" 2D", 48), ("2030-01-02", 24), ("2030-01-01T12:00+02:00", 10)]
)
def test_expiry_is_a_span_or_a_date(text, hours):
    assert parse_expiry(text, NOW) == NOW + hours * 3600


@pytest.mark.parametrize("text", ["30", "soon", "0d", "2029-12-31", "9" * 30 + "d", "01/02/2031"])
def test_unclear_or_past_expiry_is_refused(text):
    with pytest.raises(SetupError, match="--expires"):
        parse_expiry(text, NOW)
