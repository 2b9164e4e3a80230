"""`serve` as a supervisor. The engine is scripted; test_serve_embedded.py has the real one."""

import os
import signal
import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.support.parts import answers, free_port, redis_server, wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Load, Serve, alive, chat, llm_server, text_of

REDIS = r"(valkey|redis)-server"


def test_first_start_and_the_commands_beside_it(tmp_path, engine):
    # The flags must beat these in the child processes too.
    env = {"LLM_SERVER_DATA_DIR": str(tmp_path / "other"), "LLM_SERVER_PORT": "1"}
    folder = tmp_path / ("deep" * 25)
    for name in ("states/my-engine/a.state", "states/0123456789ab/a.state", "logs/engine-mine.log"):
        (folder / "data" / name).parent.mkdir(parents=True)
        (folder / "data" / name).touch()
    with Serve(folder, "--backend", engine.url, env=env) as serve:
        assert "llm-server is ready" in serve.output()
        # Only what an embedded engine left is cleared away.
        assert os.listdir(serve.data / "states") == ["my-engine"]
        assert (serve.data / "logs/engine-mine.log").exists()
        assert text_of(chat(serve.url, serve.key, "gpt-4o")) == "one"
        assert serve.key not in serve.output()
        assert not (tmp_path / "other").exists()
        for name, mode in [("admin.key", 0o600), ("run/settings.json", 0o600), ("redis", 0o700)]:
            assert stat.S_IMODE((serve.data / name).stat().st_mode) == mode
        assert serve.child(REDIS).net_connections("inet") == []

        where = ("--data-dir", serve.data)
        key = llm_server("keys", "create", "ann", "--models", "default", *where).stdout.strip()
        assert [chat(serve.url, key, seed=1).headers["x-cache"] for _ in "12"] == ["miss", "hit"]
        assert "replies forgotten: 1" in llm_server("cache", "clear", *where).stdout
        llm_server("documents", "list", *where)
        assert chat(serve.url, key, seed=1).headers["x-cache"] == "miss"
        assert "default  up     2048     4" in llm_server("status", *where).stdout

        second = llm_server("serve", *where, "--port", 0, "--backend", engine.url, status=1)
        assert f"already serving from {serve.data} (process {serve.pid})" in second.stderr
        llm_server("keys", "revoke", "ann", *where)
        assert chat(serve.url, key).status_code == 401


def test_backend_that_is_down_at_the_start_is_told_and_joins_later(tmp_path, engine):
    engine.stop()
    impatient = "from llm_server import cli; from llm_server.embedded import stack; "
    impatient += "stack.READY_WAIT_SECONDS = 0; cli.main()"
    with Serve(tmp_path, "--backend", engine.url, program=[sys.executable, "-c", impatient]) as serve:
        assert "No backend is up yet" in serve.output() and "is ready" not in serve.output()
        wait_until(lambda: f"cannot connect to {engine.url}" in serve.output())
        engine.start()
        wait_until(lambda: answers(f"{serve.url}/readyz") and chat(serve.url, serve.key).ok)


def test_parts_that_die_are_restarted(tmp_path, engine):
    with Serve(tmp_path, "--backend", engine.url) as serve:
        seen = serve.descendants()
        for name in (REDIS, "worker", "web"):
            part = serve.child(name)
            part.kill()
            wait_until(lambda name=name, part=part: serve.child(name) not in (None, part))
            wait_until(lambda: answers(f"{serve.url}/readyz") and chat(serve.url, serve.key).ok)
        assert serve.output().count("Restarting in 0 s") == 3
        seen += serve.descendants()
    assert alive(seen) == []


def test_sigterm_finishes_running_and_waiting_requests_and_leaves_nothing(tmp_path, engine):
    with Serve(tmp_path, "--backend", engine.url) as serve, ThreadPoolExecutor(8) as pool:
        parts = serve.descendants()
        engine.hold()
        replies = [pool.submit(chat, serve.url, serve.key, stream=n % 2 == 0) for n in range(8)]
        with requests.Session() as idle:
            wait_until(lambda: idle.get(f"{serve.url}/stats").json()["queue"]["waiting"] == 4)
            serve.process.terminate()
            wait_until(lambda: not answers(f"{serve.url}/healthz"))
            engine.release()
            assert [text_of(reply.result()) for reply in replies] == ["one"] * 8
            # Well inside drain_seconds, which the idle connection must not use up.
            assert serve.process.wait(30) == 0
    assert alive(parts) == []
    assert "ERROR" not in serve.output()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_and_kill_9_leave_nothing_even_with_a_request_running(tmp_path, engine, number):
    with Serve(tmp_path, "--backend", engine.url) as serve, ThreadPoolExecutor(1) as pool:
        parts = serve.descendants()
        engine.hold()
        pool.submit(chat, serve.url, serve.key)
        wait_until(lambda: engine.running)
        os.killpg(serve.pid, number)
        assert serve.process.wait(20) == (0 if number == signal.SIGINT else -number)
        wait_until(lambda: not alive(parts), timeout=20)
    assert "Traceback" not in serve.output()
    assert "admin" in llm_server("keys", "list", "--data-dir", serve.data).stdout


def test_sighup_under_load_changes_backends_and_tiers_and_refuses_a_wrong_file(tmp_path, engine):
    file = tmp_path / "settings.toml"
    model = '[server]\nweb_processes = 2\n[models.chat]\naliases = ["*"]\nbackends = [{{ url = "{}" }}]\n'
    file.write_text(model.format(engine.url))
    engine.pace = 0.02
    with (
        ScriptedEngine(reply="two", pace=0.02) as other,
        Serve(tmp_path, "--config", file) as serve,
        Load(serve.url, serve.key) as load,
    ):
        load.await_more("one")
        parts = set(serve.descendants())

        file.write_text(model.format(other.url) + "[tiers.default]\nweigth = 2\n")
        serve.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Keeping the old settings" in serve.output())
        assert "tiers.default.weigth: there is no such setting" in serve.output()
        load.await_more("one")
        assert not other.requests

        file.write_text(model.format(other.url) + "[tiers.default]\nrequests_per_minute = 99999\n")
        serve.process.send_signal(signal.SIGHUP)
        load.await_more("two", 10)
        wait_until(lambda: chat(serve.url, serve.key).headers.get("x-ratelimit-limit-requests") == "99999")
        assert set(serve.descendants()) == parts
    assert set(load.outcomes) == {"one", "two"}


def test_redis_with_password_and_tls(tmp_path, engine):
    with redis_server(tmp_path / "redis", password="s3cr@t/word", tls=True) as redis:
        with Serve(tmp_path, "--backend", engine.url, "--redis-url", redis.url) as serve:
            key = llm_server("keys", "create", "ann", "--data-dir", serve.data).stdout.strip()
            assert text_of(chat(serve.url, key)) == "one"
            assert serve.child(REDIS) is None
            assert not any("s3cr" in " ".join(part.cmdline()) for part in serve.descendants())
        assert "s3cr" not in serve.output()

        wrong = redis.url.replace("word@", "typo@")
        failed = llm_server("serve", "--data-dir", serve.data, "--port", 0, "--redis-url", wrong, status=1)
        assert "Redis at rediss://127.0.0.1" in failed.stderr and "password" in failed.stderr
        assert "s3cr" not in failed.stderr


def test_redis_that_cannot_serve_ends_the_start(tmp_path):
    with redis_server(tmp_path / "redis", args=["--replicaof", "127.0.0.1", str(free_port())]) as redis:
        failed = llm_server("serve", "--data-dir", tmp_path, "--port", 0, "--redis-url", redis.url, status=1)
    assert "Redis is a replica: give the address of its primary" in failed.stderr


def test_port_in_use_is_refused_before_anything_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        failed = llm_server("serve", "--data-dir", tmp_path, "--port", port, status=1)
    assert failed.stderr == f"Error: Port {port} is in use. Choose another with --port.\n"
    assert not (tmp_path / "admin.key").exists()


@pytest.mark.slow
def test_engine_that_cannot_load_ends_the_start_with_its_log_and_leaves_nothing(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF" + bytes(20))
    flags = ["--data-dir", tmp_path, "--port", free_port(), "--model", tmp_path / "cut.gguf"]
    failed = llm_server("serve", *flags, status=1)
    assert "llama-server for cut ended with status 1" in failed.stderr
    assert "failed to load model" in failed.stderr
    assert not (tmp_path / "redis" / "redis.sock").exists()
    assert [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in str(p.info["cmdline"])] == []
