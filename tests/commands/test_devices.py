"""Devices that `serve` does not run: those of other machines, and engines that swap by themselves."""

from contextlib import ExitStack

import psutil
import pytest
import requests

from tests.support.gateway import Gateway, sse_data, streamed_text
from tests.support.parts import Part, answers, free_port, program, wait_until
from tests.support.serving import LLM_SERVER, alive, text_of
from tests.support.shallow_model import SEEDED, shallow_gguf
from tests.support.slow_engine import command

pytestmark = pytest.mark.slow
TOKENS = 150


def test_two_machines_run_their_own_engines_and_a_reply_outlives_one(tmp_path, redis_url):
    settings = {
        "devices": {name: {"memory_gb": 10} for name in ("gpu0", "gpu1")},
        "models": {
            "chat": {"command": command("chat", tokens=TOKENS, pace=0.02), "devices": ["gpu0", "gpu1"]},
            "other": {"command": command("other"), "devices": ["gpu1"], "preload": False},
        },
        "server": {"drain_seconds": 0.1},
    }
    with Gateway(tmp_path, redis_url, workers=0, ready=False, **settings) as gateway, ExitStack() as stack:
        admin = gateway.new_key(role="admin")

        def machine(device):
            words = [*LLM_SERVER, "worker", "--device", device, "--config", gateway.file]
            part = Part(words, tmp_path / f"{device}.log", "", lambda: f"Running {device}" in part.output())
            return stack.enter_context(part)

        def loaded():
            listed = gateway.get("/admin/api/models", key=admin).json()["devices"]
            return {device["name"]: device["models"] for device in listed}

        assert gateway.chat().status_code == 503
        first, _ = machine("gpu0"), machine("gpu1")
        wait_until(lambda: gateway.chat(model="other").ok)
        assert loaded() == {"gpu0": ["chat"], "gpu1": ["other"]}
        for backend in gateway.get("/admin/api/backends", key=admin).json()["backends"]:
            assert backend["state"] != "up" or requests.get(f"{backend['url']}/props").status_code == 401

        processes = psutil.Process(first.pid).children(recursive=True)
        (engine,) = [each for each in processes if each.cmdline()[1:2] == ["-P"] and "chat" in each.cmdline()]
        events = sse_data(gateway.chat(stream=True, max_tokens=500))
        begun = [next(events) for _ in range(5)]
        engine.suspend()  # so that the reply cannot end there
        first.stop()
        assert streamed_text([*begun, *events]) == "".join(f" {number}" for number in range(TOKENS))
        assert loaded() == {"gpu0": [], "gpu1": ["chat"]} and alive(processes) == []


def test_a_real_router_is_sent_only_models_that_fit_together(tmp_path, redis_url):
    (folder := tmp_path / "ggufs").mkdir()
    for name in "ab":
        (folder / f"{name}.gguf").symlink_to(shallow_gguf())
    url = f"http://127.0.0.1:{(port := free_port())}"
    router = [program("llama-server"), "--models-dir", folder, "--port", port, "-np", 2, "-c", 1024, "-t", 1]
    models = {name: {"backends": [{"url": url, "model": name}], "devices": ["gpu0"]} for name in "ab"}

    models["typo"] = {"backends": [{"url": url, "model": "typo"}], "devices": ["gpu0"], "preload": False}

    def loaded():
        listed = requests.get(f"{url}/v1/models").json()["data"]
        return [each["id"] for each in listed if each["status"]["value"] != "unloaded"]

    env = {"LLAMA_ARG_FIT": "off"}
    with (
        Part([*router, *SEEDED], tmp_path / "router.log", url, lambda: answers(f"{url}/health"), env),
        Gateway(
            tmp_path, redis_url, ready=False, models=models, devices={"gpu0": {"memory_gb": 1}}
        ) as gateway,
    ):
        wait_until(lambda: answers(f"{gateway.url}/readyz"))
        for name in "bab":  # left to itself, the router would keep four
            assert text_of(gateway.chat(model=name, max_tokens=2))
            assert loaded() == [name]
        said = gateway.chat(model="typo").json()["error"]["message"]
        assert "set its `model` to one that it lists" in said and str(port) not in said
