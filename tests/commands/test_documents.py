import json

import pytest
from click.testing import CliRunner

from llm_server.cli import main
from tests.support.parts import free_port

TEXT = "# Café\n\nOpen from nine.\nClosed on Sundays."


@pytest.fixture
def run(gateway, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cafe.md").write_text(TEXT)
    env = {"LLM_SERVER_URL": f"{gateway.url}/v1", "LLM_SERVER_API_KEY": gateway.key}
    return lambda *args: CliRunner().invoke(main, ["documents", *args], env=env)


def documents(run, name):
    return {each["id"]: each["text"] for each in json.loads(run("export", name).stdout)["documents"]}


def test_files_are_loaded_asked_about_listed_and_deleted(run, gateway, tmp_path):
    assert run("create", "notes", "cafe.md").stdout.startswith("notes: 1 document, ")
    for name in ("more/a.txt", "more/deep/a.MD", "more/.git/b.txt", "more/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert run("add", "notes", "more", "cafe.md").stdout.endswith("(2 added, 1 there already)\n")
    assert list(documents(run, "notes")) == ["cafe.md", "a.txt", "deep/a.MD"]
    assert run("ask", "notes", "When", "is it open?").stdout == "Hello from the scripted engine.\n"
    assert TEXT in gateway.engine.requests[-1].prompt
    assert "When is it open?" in gateway.engine.requests[-1].prompt
    assert run("list").stdout.splitlines()[1].split()[:3] == ["notes", "chat", "3"]
    assert run("delete", "notes").exit_code == 0
    assert "'notes' does not exist" in run("ask", "notes", "Why?").stderr


def test_export_is_imported_under_another_name(run, tmp_path):
    run("create", "notes", "cafe.md")
    (tmp_path / "notes.json").write_text(run("export", "notes").stdout)
    assert run("import", "notes.json", "--name", "copy").exit_code == 0
    assert documents(run, "copy") == {"cafe.md": TEXT}
    assert "not an export" in run("import", "cafe.md").stderr


def test_file_as_windows_saves_it_is_the_same_document(run, tmp_path):
    (tmp_path / "cafe.md").write_text(TEXT + "\n\n", encoding="utf-8-sig", newline="\r\n")
    run("create", "notes", "cafe.md")
    assert documents(run, "notes") == {"cafe.md": TEXT}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_file_in_another_encoding_is_named_and_nothing_is_made(run, tmp_path, encoding):
    (tmp_path / "other.txt").write_text(TEXT, encoding=encoding)
    assert "other.txt: this is not UTF-8" in run("create", "notes", "cafe.md", "other.txt").stderr
    assert len(run("list").stdout.splitlines()) == 1


def test_wrong_key_or_address_is_one_clear_line(run):
    assert "key is wrong" in run("list", "--key", "sk-wrong").stderr
    assert "No answer from" in run("list", "--url", f"http://127.0.0.1:{free_port()}").stderr


def test_admin_key_is_used_only_for_the_server_of_its_data_folder(gateway, tmp_path):
    (tmp_path / "admin.key").write_text(gateway.key + "\n")
    env = {"LLM_SERVER_PORT": gateway.url.rpartition(":")[2], "LLM_SERVER_DATA_DIR": str(tmp_path)}
    assert CliRunner().invoke(main, ["documents", "list"], env=env).exit_code == 0
    assert (
        "Give a key" in CliRunner().invoke(main, ["documents", "list", "--url", gateway.url], env=env).stderr
    )


def test_login_in_netrc_does_not_replace_the_key(run, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login anonymous password me@example.com\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert run("list").exit_code == 0


def test_admin_key_does_not_go_through_a_proxy(gateway, engine, tmp_path):
    (tmp_path / "admin.key").write_text(gateway.key + "\n")
    env = {"LLM_SERVER_PORT": gateway.url.rpartition(":")[2], "LLM_SERVER_DATA_DIR": str(tmp_path)}
    proxy = {"http_proxy": engine.url, "no_proxy": None, "NO_PROXY": None}
    result = CliRunner().invoke(main, ["documents", "list"], env=env | proxy)
    assert (result.exit_code, engine.paths) == (0, [])
