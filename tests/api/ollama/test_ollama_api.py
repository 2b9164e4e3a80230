import base64
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from tests.support.parts import program, wait_until
from tests.support.scripted import Reply

HI = [{"role": "user", "content": "Hi"}]
HELLO = "Hello from the scripted engine."
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def connect(gateway):
    return ollama.Client(gateway.url, headers={"authorization": f"Bearer {gateway.key}"})


@pytest.fixture
def client(gateway):
    with connect(gateway) as client:
        yield client


def test_a_chat_is_the_same_whole_and_streamed(gateway, client):
    gateway.engine.reply = Reply("Hello there", reasoning="Let me see")
    whole = client.chat("chat:latest", HI, think=True, logprobs=True, top_logprobs=2)
    *pieces, last = client.chat("chat", HI, stream=True)
    assert (whole.message.content, whole.message.thinking) == ("Hello there", "Let me see")
    assert "".join(each.message.content for each in pieces) == "Hello there"
    assert "".join(each.message.thinking or "" for each in pieces) == "Let me see"
    assert [(each.token, len(each.top_logprobs)) for each in whole.logprobs] == [("Hello", 2), (" there", 2)]
    assert not any(each.done for each in pieces)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.eval_count) == (True, "stop", 5)
        assert end.prompt_eval_count == len(gateway.engine.requests[0].tokens)
        assert 0 < end.eval_duration <= end.total_duration


def test_options_reach_the_engine_and_those_that_cannot_are_named(gateway):
    options = {"num_predict": 2, "repeat_penalty": 1.1, "top_k": 5, "num_ctx": 8192, "tfs_z": 0.9}
    response = gateway.post("/api/generate", {"prompt": "Hi", "options": options, "keep_alive": "5m"})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.headers["x-ignored-fields"] == "keep_alive, options.num_ctx, options.tfs_z"
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert ("".join(line["response"] for line in lines), lines[-1]["done_reason"]) == ("Hello from", "length")
    assert {"repeat_penalty": 1.1, "top_k": 5}.items() <= gateway.engine.requests[0].body.items()


def test_generate_uses_the_template_unless_it_is_raw(gateway, client):
    assert client.generate("chat", "Hi", system="Be brief.").response == HELLO
    assert client.generate("chat", "<|im_start|>Hi", raw=True).response == HELLO
    templated, raw = gateway.engine.requests
    assert [each["content"] for each in templated.body["messages"]] == ["Be brief.", "Hi"]
    assert raw.prompt == "<|im_start|>Hi"


def test_tool_calls_are_whole_objects_and_results_find_their_calls(start_gateway):
    gateway = start_gateway({"has_tools": True, "vision": True})
    gateway.engine.reply = Reply(tool_calls=[("add", '{"a": 1}'), ("sub", '{"b": 2}')])
    tools = [ADD, {"type": "function", "function": {"name": "sub"}}]
    with connect(gateway) as client:
        asked = client.chat("chat", HI, tools=tools).message
        streamed = [
            c
            for each in client.chat("chat", HI, tools=tools, stream=True)
            for c in each.message.tool_calls or ()
        ]
        assert [(c.function.name, c.function.arguments) for c in streamed] == [
            ("add", {"a": 1}),
            ("sub", {"b": 2}),
        ]
        assert streamed == asked.tool_calls
        cut = client.chat("chat", HI, tools=tools, options={"num_predict": 10})
        assert (cut.done_reason, len(cut.message.tool_calls)) == ("length", 1)

        gateway.engine.reply = "Done."
        results = [{"role": "tool", "tool_name": "sub", "content": "-2"}, {"role": "tool", "content": "1"}]
        picture = {"role": "user", "content": "And this?", "images": [b"\xff\xd8\xff\xe0"]}
        client.chat("chat", [*HI, asked, *results, picture], tools=tools)
        assert "vision" in client.show("chat").capabilities
    _, calls, *answers, last = gateway.engine.requests[-1].body["messages"]
    names = {call["id"]: call["function"]["name"] for call in calls["tool_calls"]}
    assert {names[each["tool_call_id"]]: each["content"] for each in answers} == {"add": "1", "sub": "-2"}
    encoded = base64.b64encode(b"\xff\xd8\xff\xe0").decode()
    assert last["content"][0]["image_url"]["url"] == f"data:image/jpeg;base64,{encoded}"


def test_embeddings_are_those_of_the_openai_route(gateway, client):
    expected = [
        each["embedding"] for each in gateway.post("/v1/embeddings", {"input": ["a b", "c"]}).json()["data"]
    ]
    reply = client.embed("chat", ["a b", "c"])
    assert (reply.embeddings, reply.prompt_eval_count) == (expected, 3)
    assert client.embeddings("chat", "c").embedding == expected[1]
    assert len(client.embed("chat", "c", dimensions=4).embeddings[0]) == 4


def test_a_failure_raises_in_the_client_before_or_during_a_stream(gateway, client):
    with pytest.raises(ollama.ResponseError, match="'other' does not exist") as refused:
        client.chat("other", HI)
    assert refused.value.status_code == 404
    gateway.engine.fault, gateway.engine.fault_after = "error", 2
    with pytest.raises(ollama.ResponseError, match="engine"):
        list(client.chat("chat", HI, stream=True))


def test_a_stream_that_waits_sends_only_json(start_gateway):
    gateway = start_gateway(server={"stream_grace_seconds": 0.01, "stream_comment_seconds": 0.05})
    gateway.engine.hold()
    pieces = []
    with connect(gateway) as client, ThreadPoolExecutor() as pool:
        done = pool.submit(lambda: [pieces.append(each) for each in client.chat("chat", HI, stream=True)])
        wait_until(lambda: len(pieces) > 1 or done.done())
        gateway.engine.release()
        done.result()
    assert (pieces[0].message.content, "".join(each.message.content for each in pieces)) == ("", HELLO)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"format": "yaml"}, "format"),
        ({"options": {"temperature": 9}}, "options.temperature"),
        ({"options": {"num_predict": -7}}, "options.num_predict"),
        ({"options": 3}, "options"),
        ({"raw": True, "system": "a"}, "system"),
        ({"think": "lots"}, "think"),
    ],
)
def test_a_refusal_names_its_field(gateway, fields, param):
    response = gateway.post("/api/generate", {"prompt": "a"} | fields)
    assert (response.status_code, response.json()["param"]) == (400, param)
    assert param in response.json()["error"]


def test_models_cannot_be_managed(gateway, client):
    for action in (
        lambda: client.pull("llama3"),
        lambda: client.push("chat"),
        lambda: client.create("mine", from_="chat"),
        lambda: client.copy("chat", "mine"),
        lambda: client.delete("chat"),
        lambda: client.generate("chat", keep_alive=0),
    ):
        with pytest.raises(ollama.ResponseError, match="the operator of this server chooses them"):
            action()
    assert client.generate("chat").done_reason == "load"
    assert not gateway.engine.requests


def test_without_a_key_only_what_the_status_page_shows_is_open(start_gateway):
    gateway = start_gateway(models={"chat": {"aliases": ["public", "private", "*"], "expose_name": False}})

    def status(path, body=None, key=""):
        return gateway.request("POST" if body else "GET", path, json=body, key=key).status_code

    assert [each["name"] for each in gateway.get("/api/tags", key="").json()["models"]] == ["public"]
    shown = gateway.post("/api/show", {"model": "public"}, key="").json()
    assert shown["model_info"][f"{shown['model_info']['general.architecture']}.context_length"] == 2048
    assert shown["capabilities"] == ["completion", "tools"]
    assert [status("/api/show", {"model": name}) for name in ("chat", "private")] == [404, 404]
    assert status("/api/show", {"model": "public", "padding": "a" * 5000}) == 401
    assert (
        status("/api/tags", key="wrong") == status("/api/ps") == status("/api/chat", {"messages": HI}) == 401
    )

    gateway.reload(server={"public_status": False})
    wait_until(lambda: status("/api/tags") == 401)
    assert status("/api/show", {"model": "public"}) == 401
    assert status("/api/version") == status("/api/show", {"model": "private"}, gateway.key) == 200


def test_the_command_line_lists_shows_and_runs(start_gateway, tmp_path):
    gateway = start_gateway(auth={"anonymous_tier": "default"}, server={"public_status": False})

    def run(*words):
        env = os.environ | {"OLLAMA_HOST": gateway.url, "HOME": str(tmp_path)}
        command = [program("ollama"), *words]
        ended = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )
        return ended.returncode, ended.stdout if ended.returncode == 0 else ended.stderr

    assert run("list")[1].splitlines()[1].split()[0] == "chat"
    assert "2048" in wait_until(lambda: run("ps")[1].splitlines()[1:])[0].split()
    assert "context length 2048" in " ".join(run("show", "chat")[1].split())
    assert run("run", "chat", "Hi")[1].strip() == HELLO
    for words in (("pull", "llama3"), ("rm", "chat"), ("cp", "chat", "mine"), ("stop", "chat")):
        code, said = run(*words)
        assert (code, "the operator of this server chooses them" in said) == (1, True), said


def test_a_real_model_keeps_to_a_format(real_gateway):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    with connect(real_gateway) as client:
        reply = client.chat("chat", HI, format=schema, options={"temperature": 0, "num_predict": 40})
    assert isinstance(json.loads(reply.message.content)["ok"], bool)
