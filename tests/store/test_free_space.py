"""No test here fills a real disk: the floor is set high, or the disk is a small tmpfs."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
import requests

from llm_server.config import GIB, MIB, StorageConfig
from llm_server.store.free_space import DiskFull, require_room
from tests.support.parts import needs, wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Serve, chat, llm_server
from tests.support.states import files, saving_gateway, usage, words
from tests.support.stored import batch_when, chat_line, refused, results_of, start_batch, upload

NO_ROOM = {"min_free_bytes": 2**60}


@pytest.mark.parametrize(("total", "floor"), [(4000 * GIB, GIB), (100 * MIB, 5 * MIB)])
def test_default_floor_suits_large_and_small_disks(tmp_path, monkeypatch, total, floor):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=floor + 10))
    require_room(tmp_path / "not" / "yet", StorageConfig(), 10)
    with pytest.raises(DiskFull, match="min_free_bytes"):
        require_room(tmp_path, StorageConfig(), 11)


def test_batch_pauses_at_the_floor_and_goes_on_when_there_is_room(start_gateway):
    gateway = start_gateway({"slots": 1, "reply": ["a"] * 10, "pace": 0.01})
    gateway.engine.hold()
    batch = start_batch(gateway, [chat_line(number) for number in range(20)])
    wait_until(lambda: gateway.engine.requests)
    gateway.reload(storage=NO_ROOM)
    wait_until(lambda: not upload(gateway, b"{}").ok)
    gateway.engine.release()
    wait_until(lambda: f"{batch['id']} is paused" in gateway.logs())
    assert gateway.get(f"/v1/batches/{batch['id']}").json()["request_counts"]["completed"] < 20
    assert "Uploads are refused" in llm_server("check", "--config", gateway.file).stdout
    gateway.reload(storage={"min_free_bytes": 0})
    assert len(results_of(gateway, batch_when(gateway, batch))) == 20


def test_no_prompt_is_saved_at_the_floor(tmp_path, redis_url):
    system = words(300)
    with saving_gateway(tmp_path, redis_url, storage=NO_ROOM) as gateway:
        for question in ("One", "Two"):
            usage(
                gateway.chat([{"role": "system", "content": system}, {"role": "user", "content": question}])
            )
        wait_until(lambda: "a prompt was not saved: The disk of" in gateway.logs())
        assert files(gateway.engine) == []


@pytest.fixture
def small_disk(tmp_path):
    """A folder with 16 MiB of its own."""
    needs("a tmpfs")
    folder = tmp_path / "disk"
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("only root on Linux can mount a tmpfs")
    subprocess.run(command, check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_uploads_stop_before_redis_does_and_commands_say_when_it_has(small_disk, tmp_path):
    with ScriptedEngine() as engine:
        serve = Serve(small_disk, "--backend", engine.url)
        serve.log = tmp_path / "serve.log"

        def command(*words, status=0):
            done = llm_server(*words, "--data-dir", serve.data, status=status, timeout=30)
            return done.stdout + done.stderr

        def request(method, path, **options):
            return requests.request(method, serve.url + path, headers={"x-api-key": serve.key}, **options)

        def send(size):
            return request("POST", "/v1/files", files={"file": ("a", bytes(size))}, data={"purpose": "batch"})

        with serve:
            command("keys", "create", "ann")
            ids = []
            for size in (4 * MIB, MIB // 4):
                while (reply := send(size)).ok:
                    ids.append(reply.json()["id"])
                assert "disk has too little room" in refused(reply, 503)["message"]
            assert 0.7 * MIB < shutil.disk_usage(small_disk).free < 1.2 * MIB
            assert chat(serve.url, serve.key).ok
            assert request("DELETE", f"/v1/files/{ids[0]}").ok
            assert send(MIB).ok

            with suppress(OSError):
                (small_disk / "filler").write_bytes(bytes(16 * MIB))
            wait_until(lambda: "cannot write to its disk" in chat(serve.url, serve.key).text, interval=0.1)
            for line in (["check"], ["keys", "revoke", "ann"], ["cache", "clear"]):
                assert f"cannot write to the disk of {serve.data}" in command(*line, status=1)
            assert "ann" in command("keys", "list")
            assert "Wrote" in command("backup", tmp_path / "backup.zip")

            (small_disk / "filler").unlink()
            wait_until(lambda: chat(serve.url, serve.key).ok, interval=0.1)
            assert "Revoked" in command("keys", "revoke", "ann")


def test_command_does_not_report_a_change_that_its_own_redis_could_not_keep(small_disk):
    create = ["keys", "create", "--data-dir", small_disk]
    llm_server(*create, "ann")
    with suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(16 * MIB))
    # The file's last page has room for a few changes, and this takes more.
    (small_disk.parent / "tiers.toml").write_text(f"[tiers.{'t' * 20_000}]")
    config = ["--config", small_disk.parent / "tiers.toml", "--tier", "t" * 20_000]
    said = llm_server(*create, "bob", *config, status=1, timeout=30).stderr
    # Redis may find the disk full before the command's last write, and refuse that, or only after it.
    assert "may be lost" in said or "No space left" in said
