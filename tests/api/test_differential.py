"""What llama-server answers, the gateway answers too. The exceptions are those in docs/api.md."""

import pytest
import requests

from tests.api.bodies import BASES, bodies

# By the name of a body: the field that the gateway's 400 names.
EXCEPTIONS = {
    # Outside a field's range.
    "temperature=-1": "temperature",
    "temperature=100": "temperature",
    "top_p=1.5": "top_p",
    "presence_penalty=2.5": "presence_penalty",
    "frequency_penalty=-3": "frequency_penalty",
    "repeat_penalty=0": "repeat_penalty",
    'logit_bias={"15": 200}': "logit_bias",
    "many top_logprobs": "top_logprobs",
    "max_tokens=0": "max_tokens",
    # The engine answers, but not with what was asked for.
    'modalities=["text", "audio"]': "modalities",
    "a required tool and none given": "tool_choice",
    "too many dimensions": "dimensions",
    "a schema with a condition": "response_format",
    # Forms that only llama-server reads.
    'logit_bias=[["Hello", -1]]': "logit_bias",
    "text mixed with token ids": "prompt",
}


def is_answered(response):
    return response.status_code == 200 and not any(
        line.startswith((b'data: {"error"', b"event: error", b"event: response.failed"))
        for line in response.content.splitlines()
    )


@pytest.mark.parametrize("route", BASES)
def test_the_gateway_refuses_nothing_that_the_engine_answers(shallow_gateway, route):
    key, sent, refused = shallow_gateway.new_key(), bodies(route), {}
    answered = [
        name
        for name, body in sent.items()
        if is_answered(requests.post(shallow_gateway.engine.url + route, json=body, timeout=120))
    ]
    assert len(answered) > 0.8 * len(sent)
    for name in answered:
        if not is_answered(response := shallow_gateway.post(route, sent[name], key=key)):
            refused[name] = response
    assert not [f"{name}: {response.text}" for name, response in refused.items() if name not in EXCEPTIONS]
    for name in EXCEPTIONS.keys() & answered:
        assert refused[name].status_code == 400, name
        assert refused[name].json()["error"]["param"].startswith(EXCEPTIONS[name])
