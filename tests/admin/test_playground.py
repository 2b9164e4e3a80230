import pytest
import requests

from tests.support.gateway import sse_data
from tests.support.scripted import ScriptedEngine


def play(admin, messages, **fields):
    return list(sse_data(admin.call("POST", "playground", {"messages": messages} | fields, stream=True)))


def conversation(turns):
    roles = ["system", *["user", "assistant"] * turns, "user"]
    return [{"role": role, "content": f"mark{number}x " + "word " * 50} for number, role in enumerate(roles)]


@pytest.mark.parametrize("turns", [0, 40])
def test_prompt_is_what_the_engine_got_and_the_trimmed_are_those_it_lacks(gateway, admin, turns):
    messages = conversation(turns)
    prompt, *pieces, done = play(admin, messages)
    (seen,) = gateway.engine.requests
    assert prompt["text"] == seen.prompt
    assert prompt["trimmed"] == [i for i in range(len(messages)) if f"mark{i}x" not in seen.prompt]
    assert bool(prompt["trimmed"]) == bool(turns)
    assert "".join(piece["text"] for piece in pieces) == gateway.engine.reply
    assert admin.get("usage", account=admin.name)["total"]["prompt_tokens"] == done["prompt_tokens"]
    assert admin.actions() == [("playground", "chat")]


def test_engine_that_hides_its_template_shows_the_messages_of_the_last_attempt(start_gateway, operator_of):
    # The engine's context is smaller than the settings say, so it sends the first prompts back.
    with ScriptedEngine(kind="openai", context=700) as engine:
        gateway = start_gateway(engine, models={"chat": {"backends": [{"url": engine.url, "context": 2048}]}})
        messages = conversation(30)
        prompt = [event for event in play(operator_of(gateway), messages) if event["type"] == "prompt"][-1]
    assert engine.paths.count("/v1/chat/completions") > 1
    assert prompt["text"] is None
    assert prompt["messages"] == gateway.engine.requests[-1].body["messages"]
    assert prompt["messages"] == [each for i, each in enumerate(messages) if i not in prompt["trimmed"]]


def test_failure_in_the_stream_is_an_error_event(gateway, admin):
    gateway.engine.fault, gateway.engine.fault_after, gateway.engine.pace = "error", 4, 0.05
    reply = admin.call("POST", "playground", {"messages": conversation(0)}, stream=True)
    assert list(sse_data(reply))[-1]["type"] == "error"


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_prompt_shown_has_as_many_tokens_as_a_real_engine_read(real_gateway, operator_of, model):
    messages = [{"role": "user", "content": "Say hello."}]
    prompt, *_, done = play(operator_of(real_gateway), messages, model=model, max_tokens=2)
    body = {"content": prompt["text"], "add_special": True}
    tokens = requests.post(f"{real_gateway.engine.url}/tokenize", json=body, timeout=30).json()["tokens"]
    assert len(tokens) == done["prompt_tokens"]
