"""Through a gateway on a real engine, a promise about the reply is kept, or refused with a 400 that names it.

These hold for any model. `make test-engine` runs them on the operator's engine, and `make test` on
llama-server, which may refuse none.
"""

import json
import re
from types import SimpleNamespace

import jsonschema
import pytest

from tests.support.engine_check import given_engine
from tests.support.gateway import Gateway

pytestmark = pytest.mark.slow

GIVEN = given_engine()
FORM = ("response_format", "structured_outputs")
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


CITY = closed(city={"enum": ["Paris", "Rome"]})
SCHEMAS = {
    "plain": closed(city={"enum": ["Paris"]}, big={"type": "boolean"}),
    "bounds": closed(age={"type": "integer", "minimum": 90, "maximum": 99}),
    "pattern": closed(zip={"type": "string", "pattern": r"^(?=.*7)\d{5}$"}),
    "unique items": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "uniqueItems": True},
    "unknown format": closed(file={"type": "string", "format": "file-path", "maxLength": 5}),
    "all of": {"allOf": [{"type": "string"}, {"enum": ["yes", "no"]}]},
}


@pytest.fixture(scope="module", params=["given" if GIVEN else "llama.cpp"])
def api(request, tmp_path_factory, redis_url):
    backends = [GIVEN or {"url": request.getfixturevalue("real_llama").url}]
    models = {
        "chat": {"backends": backends, "defaults": {"reasoning_effort": "none"}},
        "instruct": {"backends": backends, "prompt_format": "instruct"},
    }
    with Gateway(tmp_path_factory.mktemp("promises"), redis_url, models=models) as gateway:

        def post(path, *, may_refuse=(), **fields):
            response = gateway.post(path, {"model": "chat", "max_tokens": 60, "temperature": 0} | fields)
            error = {} if response.ok else response.json()["error"]
            named = error and any(f"'{name}' cannot be honoured" in error["message"] for name in may_refuse)
            if GIVEN and response.status_code == 400 and named:
                pytest.skip(error["message"])
            if error:
                pytest.fail(f"The gateway answered {response.status_code}: {error['message']}")
            return response

        def chat(*messages, **fields):
            return post("/v1/chat/completions", messages=messages or [QUESTION], **fields).json()["choices"][
                0
            ]

        def complete(**fields):
            return post("/v1/completions", **{"prompt": "1, 2, 3,"} | fields).json()["choices"][0]

        yield SimpleNamespace(post=post, chat=chat, complete=complete)


@pytest.mark.parametrize("place", [0, 5], ids=["first", "last"])
def test_any_of_six_stop_strings_ends_the_reply(api, place):
    stops = [f"never {number}" for number in range(5)]
    stops.insert(place, ", 6")
    choice = api.complete(stop=stops)
    assert (choice["text"], choice["finish_reason"]) == (" 4, 5", "stop")


def test_three_stop_strings_work_beside_those_of_the_instruct_format(api):
    choice = api.chat(model="instruct", stop=["e", "a", "."])
    assert not {*"ea."} & {*choice["message"]["content"]} and choice["finish_reason"] == "stop"


def test_top_p_of_zero_is_greedy(api):
    prompt = {"prompt": "Once upon a time,", "max_tokens": 8}
    assert api.complete(**prompt, top_p=0, temperature=2)["text"] == api.complete(**prompt)["text"]


@pytest.mark.parametrize("fields", [{"temperature": 3}, {"min_tokens": 9}, {"top_k": 5}], ids="".join)
def test_sampler_that_the_engine_may_not_take_is_no_error(api, fields):
    assert api.chat(max_tokens=2, **fields)["finish_reason"] in ("stop", "length")


def test_logprobs_cover_the_reply(api):
    choice = api.chat(max_tokens=3, logprobs=True, may_refuse=["logprobs"])
    tokens = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert "".join(tokens) == choice["message"]["content"] != ""


def test_prefill_is_continued(api):
    begun = {"role": "assistant", "content": "Monday, Tuesday, Wednesday,"}
    question = {"role": "user", "content": "List the days of the week."}
    refusable = ["continue_final_message"]
    choice = api.chat(question, begun, continue_final_message=True, max_tokens=4, may_refuse=refusable)
    assert choice["message"]["content"].split(",")[0].strip() == "Thursday"


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        pytest.param({"regex": r'[\]"^\\-]a\d{2}[一-龥]😀'}, r'[\]"^\\-]a\d{2}[一-龥]😀', id="regex"),
        pytest.param({"choice": ['"C++"', "C#\\"]}, r'"C\+\+"|C#\\', id="choice"),
        pytest.param({"grammar": r'root ::= "{\"city\":1}"'}, r'\{"city":1\}', id="grammar"),
    ],
)
def test_reply_matches_its_constraint(api, constraint, pattern):
    choice = api.chat(structured_outputs=constraint, may_refuse=FORM)
    assert re.fullmatch(pattern, choice["message"]["content"])


@pytest.mark.parametrize("name", SCHEMAS)
def test_reply_fits_its_schema(api, name):
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMAS[name]}}
    choice = api.chat(response_format=form, may_refuse=FORM)
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMAS[name])


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_required_call_of_a_strict_tool_fits_its_schema(api, model):
    tools = [tool("get_weather", CITY, strict=True)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "model": model}
    choice = api.chat(**fields, may_refuse=["tool_choice", *FORM])
    [call] = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


@pytest.mark.parametrize("name", ["plain", "pattern", "unique items", "unknown format"])
def test_named_tool_is_the_one_that_is_called(api, name):
    parameters = closed(value=SCHEMAS[name])
    tools = [tool("get_weather", CITY), tool("note", parameters, strict=True)]
    named = {"type": "function", "function": {"name": "note"}}
    choice = api.chat(tools=tools, tool_choice=named, max_tokens=100, may_refuse=["tool_choice", *FORM])
    [call] = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "note"
    jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_conversation_goes_on_after_a_tool_result(api, tool_choice):
    function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    called = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "18 degrees and sunny"}
    fields = {"tools": [tool("get_weather", CITY)], "tool_choice": tool_choice, "max_tokens": 40}
    message = api.chat(QUESTION, called, result, **fields, may_refuse=FORM)["message"]
    assert message["content"] or (tool_choice == "auto" and message["tool_calls"])
