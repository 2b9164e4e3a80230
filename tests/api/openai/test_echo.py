import pytest

from llm_server.api.openai.completions import CompletionBody, completion_reply
from llm_server.generation import Call, Choice, Logprob, Result, Text, Usage
from llm_server.prompt.continuation import continuation
from tests.support.gateway import Gateway, sse_data
from tests.support.scripted import ScriptedEngine

pytestmark = pytest.mark.slow
ECHO = {"prompt": "The sky is blue", "echo": True, "logprobs": 1, "max_tokens": 1}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, redis_url):
    with (
        ScriptedEngine(kind="vllm") as engine,
        Gateway(tmp_path_factory.mktemp("echo"), redis_url, [engine]) as gateway,
    ):
        yield gateway


def choices(gateway, **fields):
    response = gateway.post("/v1/completions", ECHO | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def test_the_prompts_tokens_come_first_and_the_very_first_has_no_logprob(vllm):
    (choice,) = choices(vllm)
    logprobs = choice["logprobs"]
    assert choice["text"] == "The sky is blueHello"
    assert logprobs["tokens"] == ["The", " sky", " is", " blue", "Hello"]
    assert logprobs["token_logprobs"] == [None, *[-0.25] * 4]
    assert logprobs["top_logprobs"][:2] == [None, {" sky": -0.25}]
    assert logprobs["text_offset"] == [0, 3, 7, 10, 15]
    events = list(sse_data(vllm.post("/v1/completions", ECHO | {"stream": True}, stream=True)))[:-1]
    pieces = [each["choices"][0]["logprobs"] or {} for each in events]
    assert {name: [value for each in pieces for value in each.get(name, ())] for name in logprobs} == logprobs


def test_no_tokens_scores_lists_of_token_ids_alone(vllm):
    prompts = [vllm.engine.tokenize(text) for text in ("One two", "Three")]
    scored = choices(vllm, prompt=prompts, max_tokens=0)
    assert [each["text"] for each in scored] == ["One two", "Three"]
    assert [each["logprobs"]["token_logprobs"] for each in scored] == [[None, -0.25], [None]]


def test_a_stop_string_ends_the_reply_and_never_the_prompt(vllm):
    assert choices(vllm, stop=[" sky", " the"], max_tokens=9)[0]["text"] == "The sky is blueHello from"


@pytest.mark.parametrize("fields", [{"stop": list("abcde")}, {"regex": "a"}])
def test_what_would_have_to_be_checked_in_the_reply_is_refused(vllm, fields):
    response = vllm.post("/v1/completions", ECHO | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "echo")


def test_an_unlikely_token_does_not_hide_the_likeliest_of_the_same_spelling():
    part_of_a_character = Logprob("", -5.0, top=(Logprob("", -0.5),))
    result = Result([Choice(logprobs=[part_of_a_character])], Usage())
    reply = completion_reply(result, "chat", "req_1", CompletionBody(prompt="a", logprobs=1))
    assert reply["choices"][0]["logprobs"]["top_logprobs"] == [{"": -0.5}]


def test_an_echo_is_never_continued():
    assert continuation(Call(prompt="a"), [Text("b")]) == Call(prompt="ab")
    assert continuation(Call(prompt="a", echo="first"), [Text("ab")]) is None
