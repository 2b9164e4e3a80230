"""`engine build` with real cmake and ninja, on a stand-in for the source that needs no compiler."""

import hashlib
import io
import os
import signal
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest

from llm_server.embedded.programs import built_folder, find_program
from tests.support.parts import program, starter_gguf, wait_until
from tests.support.serving import LLM_SERVER, alive, llm_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")]

CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.14)
project(stand_in NONE)
add_custom_target(llama-server COMMAND sh ${CMAKE_SOURCE_DIR}/compile.sh ${CMAKE_SOURCE_DIR})
add_custom_target(llama-fit-params)
"""
COMPILE = 'mkdir -p bin; cp "$1/engine" bin/llama-server; cp "$1/engine" bin/llama-fit-params'
OLD = "#!/bin/sh\n# the engine from before\n"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.downloads += 1


@pytest.fixture(scope="module")
def real():
    return {name: program(name) for name in ("llama-server", "cmake", "ninja")} | {"model": starter_gguf()}


@pytest.fixture
def machine(real, tmp_path, monkeypatch):
    """A machine with no GPU, that has built an engine before. Its PATH is `tmp_path / "bin"`."""
    (tmp_path / "bin").mkdir()
    for name in ("cmake", "ninja", "sh", "mkdir", "cp", "sleep", "uname"):
        (tmp_path / "bin" / name).symlink_to(real.get(name) or find_program(name))
    models = tmp_path / "my cache/llm-server/models"
    models.mkdir(parents=True)
    (models / real["model"].name).symlink_to(real["model"])
    for name, value in {"PATH": tmp_path / "bin", "XDG_CACHE_HOME": tmp_path / "my cache"}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, "unused")
    built_folder().mkdir(parents=True)
    (built_folder() / "llama-server").touch(mode=0o755)
    (built_folder() / "llama-server").write_text(OLD)
    return tmp_path


@pytest.fixture
def host(machine):
    with HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=machine)) as server:
        server.downloads = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(machine, host):
    """Serves a release whose `compile.sh` makes the shell script `engine`. Gives the command to build it."""

    def publish(engine="", compile=COMPILE):
        files = {"CMakeLists.txt": CMAKE_LISTS, "tools/server/CMakeLists.txt": "", "compile.sh": compile}
        with tarfile.open(machine / "release.tar.gz", "w:gz") as archive:
            for name, text in (files | {"engine": f"#!/bin/sh\n{engine}\n"}).items():
                entry = tarfile.TarInfo(f"release-1/vendor/llama.cpp/{name}")
                entry.size, entry.mode = len(text.encode()), 0o755
                archive.addfile(entry, io.BytesIO(text.encode()))
        sha256 = hashlib.sha256((machine / "release.tar.gz").read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{host.server_port}/release.tar.gz"
        return ["engine", "build", "--cpu-only", "--source", url, "--sha256", sha256]

    return publish


def engine_in_use():
    return find_program("llama-server").read_text()


def test_stopped_build_goes_on_and_is_used_until_reset(publish, real, machine, host):
    wait = f'if [ ! -e "{machine}/started" ]; then : > "{machine}/started"; sleep 600; fi; '
    command = publish(f'exec "{real["llama-server"]}" "$@" -t 1', wait + COMPILE)
    with subprocess.Popen([*LLM_SERVER, *command], stderr=subprocess.PIPE, text=True) as first:
        try:
            wait_until((machine / "started").exists, timeout=120)
            tools = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.send_signal(signal.SIGINT)
        assert "Stopped. The engine that serve uses has not changed." in first.communicate()[1]
    wait_until(lambda: not alive(tools))
    assert engine_in_use() == OLD

    second = llm_server(*command)
    assert "100%" in second.stderr and "Configuring" not in second.stderr and host.downloads == 1
    assert str(real["llama-server"]) in engine_in_use()
    assert sorted(os.listdir(built_folder())) == ["llama-fit-params", "llama-server"]
    assert not list(machine.glob("my cache/llm-server/builds/*/*"))

    llm_server("engine", "reset")
    assert find_program("llama-server") is None


@pytest.mark.parametrize(
    ("engine", "compile", "cause"),
    [
        ("", "echo 'ggml.c:1: error: no such instruction'; exit 1", "no such instruction"),
        ("kill -ILL $$", COMPILE, "The new engine was killed (Illegal instruction)"),
        # A wrong scale for positions stands in for a miscompiled kernel.
        ('exec "{}" "$@" -t 1 --rope-freq-scale 0.001', COMPILE, "The new engine computes wrongly"),
    ],
)
def test_failure_leaves_the_old_engine(publish, real, engine, compile, cause):
    failed = llm_server(*publish(engine.format(real["llama-server"]), compile), status=1)
    assert cause in failed.stderr
    assert engine_in_use() == OLD


def test_source_that_is_not_the_pinned_release_is_not_unpacked(publish, machine):
    *command, _, sha256 = publish()
    assert f"is {sha256}, and not 0570c973" in llm_server(*command, status=1).stderr
    assert not [path for path in machine.glob("my cache/llm-server/builds/*/**/*") if path.is_file()]


def test_machine_with_a_gpu_is_not_moved_to_the_cpu_unasked(publish, machine, host):
    (machine / "bin/nvidia-smi").touch(mode=0o755)
    command = [word for word in publish() if word != "--cpu-only"]
    assert "add --cpu-only" in llm_server(*command, status=1).stderr
    assert not host.downloads
