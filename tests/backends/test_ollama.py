"""What is particular to Ollama, on the real one where the starter model can show it."""

import json

import pytest

from llm_server.backends import discover
from llm_server.config import BackendConfig
from llm_server.constraints import verify
from llm_server.errors import EngineError
from llm_server.generation import Call, Constraint, Message, Placement, Sampling, Tool, Toolset, Work, collect

GREEDY = Sampling(temperature=0, repetition_penalty=1)
HI = (Message.of("user", "Hi"),)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(**keywords):
    return {"type": "string", **keywords}


WIDE = {f"a_rather_long_property_name_{number}": {"type": "null"} for number in range(300)}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}}}
AWKWARD = {
    "shorthand classes": text(pattern=r"^\d{2}-(?:\w|\s)\.$"),
    "no anchors, quotes and Chinese": text(pattern=r'"\\[你好]|(a|)b'),
    "huge counts": record(
        a={"const": '\\"\n'}, b={"type": "array", "maxItems": 5000, "items": text(maxLength=9999)}
    ),
    "extra properties beside odd names": record(**{"名]\\": {"type": "boolean"}})
    | {"additionalProperties": text()},
    "a grammar past the buffer": {"type": "object", "properties": WIDE},
    "recursion": TREE,
    "anything": {"anyOf": [{}, {"type": ["integer", "null"], "minimum": -5, "maximum": 1e30}]},
}


@pytest.fixture(scope="module")
def ollama(real_ollama):
    return discover(BackendConfig(real_ollama.url, model="Starter"))


def run(backend, info, call):
    return collect(backend.generate(call, info, Placement()))


@pytest.mark.parametrize("schema", AWKWARD.values(), ids=AWKWARD)
def test_schema_that_would_crash_it_is_rewritten(ollama, schema):
    constraint = Constraint("json", json.dumps(schema))
    choice = run(
        *ollama, Call(prompt="JSON:", max_tokens=12, sampling=GREEDY, constraint=constraint)
    ).choices[0]
    assert choice.text
    if choice.finish == "stop" or "pattern" in schema:
        verify(constraint, choice.text)


@pytest.mark.parametrize(
    "schema",
    [
        text(pattern="^(a*)*$"),
        text(pattern="^(?=a).$"),
        text(minLength=3000),
        record(**{"$ref": text()}),
        {"allOf": [record(), record()]},
    ],
)
def test_schema_that_cannot_be_made_safe_is_refused(ollama, schema):
    backend, info = ollama
    work = Work((Call(HI, constraint=Constraint("json", json.dumps(schema))),))
    assert backend.refusal(work, info).param == "response_format"


def test_required_tool_is_called_though_ollama_has_no_tool_choice(ollama):
    toolset = Toolset((Tool("lamp", parameters=record(on={"type": "boolean"})),), "required", named="lamp")
    choice = run(*ollama, Call(HI, max_tokens=80, sampling=GREEDY, toolset=toolset)).choices[0]
    assert (choice.finish, choice.text, choice.tool_calls[0].name) == ("tool_calls", "", "lamp")
    assert "on" in json.loads(choice.tool_calls[0].arguments)


def test_trailing_assistant_message_is_continued(ollama):
    said = (Message.of("user", "Count"), Message.of("assistant", "1, 2, 3,"))
    assert run(*ollama, Call(said, max_tokens=2, sampling=GREEDY)).choices[0].text == " 4"


def test_reply_ends_at_the_configured_context_instead_of_shifting_it(real_ollama, ollama, request):
    # Later tests would find the model still loaded at this size.
    request.addfinalizer(lambda: run(*ollama, Call(HI, max_tokens=1)))
    backend, info = discover(BackendConfig(real_ollama.url, context=32))
    result = run(backend, info, Call(prompt="1, 2, 3, 4, 5, 6, 7, 8, 9,", max_tokens=100, sampling=GREEDY))
    assert result.choices[0].finish == "length"
    assert result.usage.prompt_tokens + result.usage.completion_tokens <= 33


def test_unknown_model_is_reported_with_those_that_there_are(real_ollama):
    with pytest.raises(EngineError) as raised:
        discover(BackendConfig(real_ollama.url, model="other"))
    assert "starter:latest" in raised.value.detail
