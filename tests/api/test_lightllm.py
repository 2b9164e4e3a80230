import json
from contextlib import ExitStack

import pytest

from tests.support.gateway import sse_data
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine

# What LightLLM's own SamplingParams sends when nothing is set.
WHOLE_SET = {
    "do_sample": False,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "exponential_decay_length_penalty": [1, 1.0],
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 1,
    "image_max_patch_num": -1,
    "min_new_tokens": 1,
    "ignore_eos": False,
    "max_new_tokens": 16,
    "stop_sequences": None,
    "best_of": 1,
    "input_penalty": False,
    "regular_constraint": None,
    "guided_grammar": None,
    "guided_json": None,
    "allowed_token_ids": None,
    "move_kv_to_decode_node": None,
    "group_request_id": -1,
    "suggested_dp_index": None,
    "skip_special_tokens": True,
    "add_special_tokens": True,
    "add_spaces_between_special_tokens": True,
    "print_eos_token": False,
}
HELLO = "Hello from the scripted engine."


def generate(gateway, path="/generate", **parameters):
    body = {"inputs": "Say hi", "parameters": parameters, "multimodal_params": {"images": []}}
    return gateway.post(path, body, stream=True)


def test_the_whole_parameter_set_works_on_every_kind_of_engine(start_gateway):
    kinds = ["llama.cpp", "openai", "vllm", "lightllm", "ollama"]
    with ExitStack() as stack:
        engines = {kind: stack.enter_context(ScriptedEngine(kind=kind)) for kind in kinds}
        models = {kind: {"backends": [{"url": engine.url, "kind": kind}]} for kind, engine in engines.items()}
        gateway = start_gateway(engines["llama.cpp"], models=models)
        for kind in kinds:
            reply = gateway.post("/generate", {"inputs": "Hi", "parameters": WHOLE_SET, "model": kind}).json()
            assert reply.get("generated_text") == [HELLO], (kind, reply)


@pytest.mark.parametrize("parameters", [WHOLE_SET, dict.fromkeys(WHOLE_SET), {}])
def test_the_default_is_16_greedy_tokens(gateway, parameters):
    gateway.engine.reply = [" a"] * 30
    assert generate(gateway, **parameters).json() == {
        "generated_text": [" a" * 16],
        "count_output_tokens": 16,
        "finish_reason": "length",
        "prompt_tokens": 2,
    }
    assert gateway.engine.requests[0].body["temperature"] == 0


def test_samplers_and_stop_sequences_are_honoured(gateway):
    reply = generate(gateway, do_sample=True, temperature=0.5, top_k=-1, stop_sequences=" the").json()
    assert (reply["generated_text"], reply["finish_reason"]) == (["Hello from"], "stop")
    sent = gateway.engine.requests[0].body
    assert (sent["temperature"], sent["top_k"]) == (0.5, 0)


def test_several_replies_make_each_field_a_list(gateway):
    reply = generate(gateway, best_of=2, return_details=True).json()
    assert reply["generated_text"] == [HELLO, HELLO]
    assert (reply["count_output_tokens"], reply["finish_reason"]) == ([6, 6], ["stop", "stop"])
    assert ["".join(token["text"] for token in tokens) for tokens in reply["tokens"]] == [HELLO, HELLO]


@pytest.mark.parametrize(
    "constraint",
    [
        {"regular_constraint": r"\d\d"},
        {"guided_json": '{"type": "integer"}'},
        {"guided_grammar": 'root ::= "42"'},
    ],
)
def test_constraints_hold(gateway, constraint):
    assert generate(gateway, **constraint).status_code == 502
    gateway.engine.reply = "42"
    assert generate(gateway, **constraint).json()["generated_text"] == ["42"]


def test_a_stream_ends_with_one_finished_event_that_has_the_usage(gateway):
    *tokens, last = sse_data(generate(gateway, "/generate_stream", **WHOLE_SET))
    assert "".join(event["token"]["text"] for event in tokens) == HELLO
    assert not any(event["finished"] or event["finish_reason"] for event in tokens)
    assert (last["finished"], last["finish_reason"]) == (True, "stop")
    assert (last["token"]["count_output_tokens"], last["token"]["prompt_tokens"]) == (6, 2)


def test_a_waiting_stream_sends_no_comment(gateway):
    gateway.engine.hold()
    response = generate(gateway, "/generate_stream")  # returns once the grace period is over
    wait_until(lambda: gateway.engine.running)
    gateway.engine.release()
    assert response.content.startswith(b"\ndata:{")
    assert [json.loads(line[5:]) for line in response.content.splitlines() if line][-1]["finished"]


def test_a_stream_that_fails_ends_with_a_message(gateway):
    gateway.engine.fault, gateway.engine.fault_after, gateway.engine.pace = "error", 3, 0.02
    *tokens, last = sse_data(generate(gateway, "/generate_stream"))
    assert last["message"]
    assert not any(event["finished"] for event in tokens)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("/generate", "allowed_token_ids", [1]),
        ("/generate", "stop_sequences", [[1, 2]]),
        ("/generate", "max_new_tokens", 0),
        ("/generate", "top_p", 2),
        ("/generate", "regular_constraint", "("),
        ("/generate_stream", "n", 2),
    ],
)
def test_a_refusal_has_lightllms_message(gateway, path, name, value):
    response = generate(gateway, path, **{name: value})
    assert response.status_code == 400
    assert f"'parameters.{name}'" in response.json()["message"]
