"""A model with no engine up is answered by its fallbacks."""

from types import SimpleNamespace

import pytest

from llm_server.accounts.keys import Account
from llm_server.config import parse_config
from llm_server.generation import EngineInfo
from llm_server.pipeline.catalog import Catalog
from llm_server.pipeline.fallbacks import answering
from llm_server.scheduler.backends import read_backends, set_drained
from tests.support.gateway import sse_data
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine


def test_first_fallback_that_is_up_and_allowed_answers_and_is_named(start_gateway):
    with ScriptedEngine(reply="small") as small, ScriptedEngine(reply="last", kind="openai") as last:
        models = {
            "chat": {"fallbacks": ["broken", "small"], "expose_name": False},
            "broken": {"backends": [{"url": "http://never.invalid", "down_reason": "no GPU"}]},
            "small": {"backends": [{"url": small.url}], "fallbacks": ["last"]},
            "last": {"backends": [{"url": last.url}], "aliases": ["spare"], "expose_name": False},
        }
        gateway = start_gateway({"reply": "main"}, models=models, ready=False)
        ids = {name: model.backends[0].id for name, model in gateway.config.models.items()}

        def answer(**options):
            reply = gateway.chat(**options)
            if not reply.ok:
                return reply.json()["error"]["code"]
            text = reply.json()["choices"][0]["message"]["content"]
            return text, reply.json()["model"], reply.headers.get("x-fallback-model")

        wait_until(lambda: all(gateway.chat(model=name).ok for name in ("small", "last")))
        wait_until(lambda: answer() == ("main", "chat", None))
        assert answer(model="broken") == "no_backend"

        # Redis knows of a drain at once, and the web process only at its next beat.
        set_drained(gateway.store, ids["chat"], True)
        assert answer() == ("small", "small", "small")
        set_drained(gateway.store, ids["chat"], False)

        gateway.engine.stop()
        wait_until(lambda: read_backends(gateway.store, [ids["chat"]])[ids["chat"]].state == "down")
        assert answer() == ("small", "small", "small")
        for path, body in (
            ("/v1/completions", {"prompt": [5, 6]}),
            ("/tokenize", {"prompt": "a"}),
            ("/tokenize", {"messages": [{"role": "user", "content": "a"}]}),
        ):
            assert gateway.post(path, body).status_code == 503  # token ids are one model's own
        assert next(sse_data(gateway.chat(stream=True)))["model"] == "small"
        assert answer(key=gateway.new_key(models=["chat", "last"])) == ("last", "spare", "spare")
        assert answer(key=gateway.new_key(models=["chat"])) == "no_backend"
        assert answer(key=gateway.new_key(models=["small"])) == "model_not_found"

        for name in ("small", "last"):
            set_drained(gateway.store, ids[name], True)
        assert answer() == "no_backend"
        gateway.engine.start()
        wait_until(lambda: answer() == ("main", "chat", None))


@pytest.mark.parametrize(
    ("told", "task", "answers"),
    [
        (("chat", "embedding"), "chat", "small"),
        (("chat", "embedding"), "embedding", "main"),
        (("embedding",), "embedding", "embedder"),
        (("embedding",), "chat", "main"),
        (("transcription",), "transcription", "main"),
        (None, "rerank", "ranker"),  # no worker has seen its engine
    ],
)
def test_a_fallback_has_the_task_of_the_model_and_of_the_request(told, task, answers):
    tasks = {"ranker": ("rerank",), "small": ("chat", "embedding"), "embedder": ("embedding",), "main": told}
    models = {name: {"backends": [{"url": f"http://{name}.invalid"}]} for name in tasks}
    models["main"]["fallbacks"] = ["ranker", "small", "embedder"]
    config = parse_config({"models": models})
    engines = {
        model.backends[0].id: EngineInfo("vllm", 1, 512, name, tasks=tasks[name])
        for name, model in config.models.items()
        if tasks[name]
    }
    catalog = Catalog(config, SimpleNamespace(engines=engines, state_of=lambda _: "ready"))
    assert answering("main", task, Account("ada"), catalog, config, down=["main"]) == answers
