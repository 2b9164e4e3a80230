"""Finding out what a server is: never from an error, and never by making it load a model or generate."""

import pytest
import requests

from llm_server.backends import discover
from llm_server.config import BackendConfig
from llm_server.errors import EngineError
from llm_server.generation import Call, Message, Placement, Sampling, collect
from tests.support import scripted_llama
from tests.support.parts import Part, answers, free_port, program
from tests.support.scripted import ScriptedEngine
from tests.support.scripted_http import Refused
from tests.support.shallow_model import SEEDED, shallow_gguf


def answering(status):
    def route(engine, http):
        raise Refused(status, "scripted failure")

    return route


def listing(owner, **more):
    return lambda engine, http: {"data": [{"id": engine.model, "owned_by": owner} | more]}


@pytest.mark.parametrize("status", [500, 502, 429])
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("llama.cpp", "/props"),
        ("llama.cpp", "/tokenize"),
        ("llama.cpp", "/v1/embeddings"),
        ("vllm", "/v1/models"),
        ("sglang", "/server_info"),
        ("ollama", "/api/version"),
        ("lightllm", "/get_model_name"),
    ],
)
def test_failure_during_detection_decides_nothing(scripted, kind, path, status):
    engine, backend, info = scripted(kind)
    engine.routes[path] = answering(status)
    with pytest.raises(EngineError) as raised:
        discover(backend.config)
    assert f"answered {status}" in raised.value.detail
    engine.routes.clear()
    assert discover(backend.config)[1] == info


def test_llama_server_that_refuses_the_key_is_not_taken_for_a_generic_server():
    with ScriptedEngine(routes={"/props": answering(401)}) as engine, pytest.raises(EngineError) as raised:
        discover(BackendConfig(engine.url))
    assert "api_key_env" in raised.value.detail


def test_tabby_is_generic_though_its_props_give_its_sizes(scripted):
    routes = {"/props": scripted_llama.props, "/v1/models": listing("tabbyAPI")}
    engine, backend, info = scripted("openai", routes=routes, slots=6, context=900)
    assert (info.kind, info.slots, info.context, backend.check(info)) == ("openai", 6, 900, True)
    list(backend.generate(Call(prompt="a", max_tokens=2), info, Placement()))
    assert engine.requests[0].body["max_tokens"] == 2


def test_llama_swap_is_asked_only_for_its_list(scripted):
    engine, backend, info = scripted(
        config={"model": "scripted"}, routes={"/v1/models": listing("llama-swap")}
    )
    assert (info.kind, backend.check(info), set(engine.paths)) == ("openai", True, {"/v1/models"})


@pytest.mark.parametrize(
    "routes",
    [
        {"/get_server_info": lambda engine, http: {"max_req_total_len": 777}},
        {"/v1/models": listing("lightllm", max_model_len=777)},
    ],
)
def test_newer_lightllm_tells_its_context_and_is_not_made_to_generate(scripted, routes):
    engine, _, info = scripted("lightllm", routes=routes)
    assert (info.kind, info.context, "/generate" in engine.paths) == ("lightllm", 777, False)


def test_penalty_window_of_minus_one_is_sent_as_the_context(scripted):
    engine, backend, info = scripted(context=700)
    call = Call(prompt="a", sampling=Sampling(repeat_last_n=-1, dry_penalty_last_n=-1))
    list(backend.generate(call, info, Placement()))
    assert [engine.requests[0].body[name] for name in ("repeat_last_n", "dry_penalty_last_n")] == [700, 700]


def test_model_that_a_router_evicts_during_a_probe_is_not_loaded_again(scripted):
    def tokenize(engine, http):
        queries.append(http.query)
        raise Refused(400, "model is not loaded")

    queries, status = [], {"value": "loaded", "args": ["--parallel", "2", "--ctx-size", "600"]}
    routes = {"/v1/models": listing("llamacpp", status=status), "/tokenize": tokenize}
    engine, backend, info = scripted(config={"model": "scripted"}, routes=routes)
    assert (queries, info.slots, info.context) == ([{"autoload": "false"}], 2, 300)
    assert not backend.check(info)  # so it is probed again once it is loaded
    engine.routes["/props"] = lambda engine, http: (
        scripted_llama.props(engine, http) | {"models_autoload": False}
    )
    status["value"] = "unloaded"
    with pytest.raises(EngineError) as raised:
        backend.check(info)
    assert "loads none on demand" in raised.value.detail


def test_real_router_loads_a_model_only_for_a_request(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.gguf").symlink_to(shallow_gguf())
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [program("llama-server"), "--models-dir", tmp_path, "--models-max", 1, "--port", port]
    command += ["-np", 2, "-c", 1024, "-t", 1, *SEEDED]
    configs = {name: BackendConfig(url, model=name) for name in "ab"}
    call = Call((Message.of("user", "Hi"),), max_tokens=2)

    def loaded():
        listed = requests.get(f"{url}/v1/models").json()["data"]
        return [each["id"] for each in listed if each["status"]["value"] != "unloaded"]

    with Part(command, tmp_path / "router.log", url, lambda: answers(f"{url}/health")):
        known = {name: discover(config) for name, config in configs.items()}
        assert [(i.kind, i.slots, i.context) for _, i in known.values()] == [("llama.cpp", 2, 512)] * 2
        assert all(backend.check(info) for backend, info in known.values()) and loaded() == []
        for name, other in ("ab", "ba"):
            backend, info = known[name]
            assert collect(backend.generate(call, info, Placement())).choices[0].text
            assert not backend.check(info)
            backend, info = known[name] = discover(configs[name])
            assert info.counts and "<|im_start|>" in info.control_tokens and backend.check(info)
            assert known[other][0].check(known[other][1]) and discover(configs[other])
            assert loaded() == [name]
        with pytest.raises(EngineError) as raised:
            discover(BackendConfig(url))
        assert "set its `model`" in raised.value.detail
