"""`serve` with the real llama-server."""

import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from llm_server.embedded.default_build import lacks_avx
from tests.support.parts import program, starter_gguf, wait_until
from tests.support.serving import Serve, alive, chat, llm_server, text_of

CHECKOUT = Path(__file__).parents[2]
ONE_THREAD = {"LLAMA_ARG_THREADS": "1"}


def install_wheel(folder):
    """Into a new environment that borrows our libraries, but cannot see the checkout."""
    source = folder / "source"
    source.mkdir()
    # Only what the Dockerfile copies, which shows that those files are enough.
    for name in " ".join(re.findall(r"(?m)^COPY (.*) \S+$", (CHECKOUT / "Dockerfile").read_text())).split():
        assert f"!{name}" in (CHECKOUT / ".dockerignore").read_text().split()
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, source / name)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, source], check=True
    )
    shutil.rmtree(source)
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "-q", "--no-deps", "--no-compile", *folder.glob("*.whl")], check=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return packages


@pytest.mark.slow
def test_installed_wheel_serves_the_starter_model_and_the_printed_call_works(tmp_path):
    packages = install_wheel(tmp_path)
    for package in ("llm_server", "workers"):
        files = (path for path in (CHECKOUT / package).rglob("*.*") if "__pycache__" not in path.parts)
        assert [path for path in files if not (packages / path.relative_to(CHECKOUT)).exists()] == []

    program = [tmp_path / "env/bin/llm-server"]
    with Serve(tmp_path / "my data", program=program, cwd=tmp_path, env=ONE_THREAD) as serve:
        call = re.search(r"(?s)curl .*?-d '.*?'\n", serve.output())[0]
        reply = json.loads(subprocess.run(call, shell=True, capture_output=True, check=True).stdout)
        assert reply["model"] == "smollm2-135m-instruct"
        assert reply["choices"][0]["message"]["content"]

        headers = {"Authorization": f"Bearer {serve.key}"}
        embedded = requests.post(
            f"{serve.url}/v1/embeddings", json={"model": "x", "input": "Hi"}, headers=headers
        )
        assert len(embedded.json()["data"][0]["embedding"]) == 576
        assert "llama.cpp, 4 slots of 4096 tokens" in llm_server("check", "--data-dir", serve.data).stdout
        parts = serve.descendants()
    assert alive(parts) == []


def engine_of(serve):
    process = serve.child("llama-server")
    (address,) = {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
    return process, address


def test_embedded_engine_is_private_restarted_and_replaced_on_reload(tmp_path):
    file = tmp_path / "settings.toml"
    model = f'[models.chat]\naliases = ["*"]\nsource = "{starter_gguf()}"\nthreads = 1\ncontext = 256\n'
    file.write_text(model)
    with Serve(tmp_path, "--config", file, "--slots", 1) as serve, ThreadPoolExecutor(1) as pool:
        first, address = engine_of(serve)
        assert address.ip == "127.0.0.1"
        assert ("f32" in first.cmdline()) == lacks_avx(program("llama-server"))
        assert requests.get(f"http://127.0.0.1:{address.port}/slots").status_code == 401

        first.kill()
        wait_until(lambda: serve.child("llama-server") not in (None, first))
        wait_until(lambda: chat(serve.url, serve.key, max_tokens=1).ok)
        second, same = engine_of(serve)
        assert same == address

        file.write_text(model + 'engine_args = ["--no-such-flag"]\n')
        serve.process.send_signal(signal.SIGHUP)
        wait_until(lambda: re.search(r"(?s)Keeping the old settings.*--no-such-flag", serve.output()))

        # Frozen, so that its request is sure to be unfinished when the new engine takes over.
        file.write_text(model.replace("256", "512"))
        slow = pool.submit(chat, serve.url, serve.key, max_tokens=30, logit_bias={"2": -100})
        wait_until(lambda: requests.get(f"{serve.url}/stats").json()["queue"]["running"])
        second.suspend()
        serve.process.send_signal(signal.SIGHUP)
        wait_until(lambda: requests.get(f"{serve.url}/stats").json()["models"][0]["context"] == 512)
        second.resume()
        assert text_of(slow.result())
        wait_until(lambda: not alive([second]))
        assert chat(serve.url, serve.key, max_tokens=1).ok
        wait_until(lambda: len(os.listdir(serve.data / "states")) == 1)
        _, address = engine_of(serve)

    with serve:
        assert engine_of(serve)[1] == address


def test_model_that_cannot_start_is_down_with_the_cause_and_the_rest_are_served(tmp_path):
    half, file = tmp_path / "half.gguf", tmp_path / "settings.toml"
    with starter_gguf().open("rb") as whole:
        half.write_bytes(whole.read(starter_gguf().stat().st_size // 2))
    sources = {"half": half, "typo": tmp_path / "typo.gguf"} | dict.fromkeys("abcdefg", starter_gguf())
    options = "threads = 1\ncontext = 256\nslots = 1"
    file.write_text("".join(f'[models.{n}]\nsource = "{path}"\n{options}\n' for n, path in sources.items()))
    found = llm_server("check", "--config", file, "--data-dir", tmp_path / "data", status=1).stdout
    assert re.search(r"FAILED +half: .*half.gguf is incomplete: it has [\d,]+ of", found)
    assert found.count("is a whole GGUF file") == 7

    with Serve(tmp_path, "--config", file) as serve:
        wait_until(lambda: chat(serve.url, serve.key, "g", max_tokens=1).ok)
        assert chat(serve.url, serve.key, "half").json()["error"]["code"] == "no_backend"
        for cause in (
            r"half is down: llama-server for half ended",
            r"typo is down until the next reload: .*No such file",
        ):
            assert re.search(cause, serve.output())
        assert "corrupted or incomplete" in serve.output()

        shutil.copy(starter_gguf(), half)
        serve.process.send_signal(signal.SIGHUP)
        wait_until(lambda: chat(serve.url, serve.key, "half", max_tokens=1).ok, 60)
