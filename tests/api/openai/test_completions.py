import pytest
from openai.types import Completion

from tests.support.gateway import sse_data
from tests.support.wire import strictly

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(gateway, **fields):
    response = gateway.post("/v1/completions", {"model": "chat"} | fields)
    assert response.status_code == 200, response.text
    return strictly(Completion, response.json())


def test_the_prompt_reaches_the_engine_untouched(gateway):
    reply = complete(gateway, prompt="<|im_start|>user\n### USER: hi", max_tokens=2)
    assert gateway.engine.requests[0].prompt == "<|im_start|>user\n### USER: hi"
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello from", "length")
    assert reply.id.startswith("cmpl-")


def test_token_ids_are_one_prompt_and_lists_of_them_are_several(gateway):
    assert len(complete(gateway, prompt=[5, 0]).choices) == 1
    assert complete(gateway, prompt=[[5, 6], [7]]).usage.prompt_tokens == 3
    assert sorted(seen.tokens for seen in gateway.engine.requests) == [[5, 0], [5, 6], [7]]


def test_each_prompt_gets_n_choices_in_order_with_its_echo(gateway, client):
    gateway.engine.reply = lambda seen: f" after {seen.prompt}"
    fields = {"prompt": ["a", "b"], "n": 2, "best_of": 2, "echo": True}
    expected = ["a after a", "a after a", "b after b", "b after b"]
    assert [(each.index, each.text) for each in complete(gateway, **fields).choices] == list(
        enumerate(expected)
    )
    texts, reasons = [""] * 4, [None] * 4
    for chunk in client.completions.create(model="chat", stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        reasons[chunk.choices[0].index] = chunk.choices[0].finish_reason
    assert (texts, reasons) == (expected, ["stop"] * 4)


def test_logprobs_have_the_legacy_shape_whole_and_streamed(gateway, client):
    choice = complete(gateway, prompt="a", logprobs=2).choices[0]
    logprobs = choice.logprobs
    for token, at, top in zip(logprobs.tokens, logprobs.text_offset, logprobs.top_logprobs, strict=True):
        assert choice.text.startswith(token, at)
        assert token in top
        assert len(top) == 2
    stream = [
        chunk.choices[0]
        for chunk in client.completions.create(model="chat", prompt="a", logprobs=2, stream=True)
    ]
    assert [
        at for each in stream if each.logprobs for at in each.logprobs.text_offset
    ] == logprobs.text_offset
    assert complete(gateway, prompt="a", logprobs=0).choices[0].logprobs.tokens == logprobs.tokens
    assert complete(gateway, prompt="a").choices[0].logprobs is None


def test_a_stream_ends_with_its_reason_and_usage(gateway):
    body = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}}
    *_, finish, usage, done = sse_data(gateway.post("/v1/completions", body, stream=True))
    assert strictly(Completion, finish).choices[0].finish_reason == "stop"
    assert (strictly(Completion, usage).usage.completion_tokens, usage["choices"], done) == (6, [], "[DONE]")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt[1]"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"suffix": "end"}, "suffix"),
        ({"echo": True, "logprobs": 1}, "echo"),
        ({"echo": True, "prompt": [1]}, "echo"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 17}, "n"),
    ],
)
def test_a_refusal_names_its_field(gateway, fields, param):
    response = gateway.post("/v1/completions", {"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert not gateway.engine.requests
