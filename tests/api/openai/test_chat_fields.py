"""From a body to a Request, with no server."""

import json

import gevent
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.api.fields import reading
from llm_server.api.fields.reading import read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.errors import GatewayError
from llm_server.generation import Constraint, Image, Message, Sampling, Tool, ToolCall, Toolset
from tests.support.wire import refusal, under_strict_fields

PNG = "data:image/png;base64,iVBORw0KGgo="
SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"enum": ["北京"]}}}
SOURCE = msgspec.json.encode(SCHEMA).decode()
FIELDS = sorted({*ChatBody.__struct_fields__, *ChatBody.refused} - {"messages"})


def translate(**fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    return chat_request(read(json.dumps(body).encode(), ChatBody), "tester")


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def tool(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize("empty", [None, "", [], {}])
def test_null_empty_and_absent_mean_the_same_for_every_field(empty):
    assert translate(**dict.fromkeys(FIELDS, empty)) == translate()


def test_nulls_inside_objects_mean_absent_too():
    message = {"role": "user", "content": "Hi", "name": None, "tool_calls": [], "function_call": {}}
    reply = {"role": "assistant", "content": None, "tool_calls": "", "function_call": {}, "audio": None}
    assert translate(
        messages=[message, reply],
        stream_options={"include_usage": None},
        response_format={"type": "text", "json_schema": None},
        structured_outputs={"json": None, "regex": "", "choice": [], "grammar": None},
        chat_template_kwargs={"enable_thinking": None},
        stop=["", None],
    ) == translate(messages=[{"role": "user", "content": "Hi"}, {"role": "assistant"}])


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"temperature": 0, "top_k": 40.0, "min_p": 0.05}, Sampling(temperature=0, top_k=40, min_p=0.05)),
        ({"seed": -1, "top_k": -1}, Sampling(top_k=0)),
        ({"seed": 0}, Sampling(seed=0)),
        ({"random_seed": 2**40}, Sampling(seed=2**40)),
        ({"random_seed": -1}, Sampling()),
        ({"repeat_penalty": 1.1, "typ_p": 0.9}, Sampling(repetition_penalty=1.1, typical_p=0.9)),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, Sampling(repetition_penalty=1.2)),
        ({"mirostat_mode": 2, "ban_eos_token": True}, Sampling(mirostat=2, ignore_eos=True)),
        ({"logit_bias": {"15": -100, "7": 2.5}}, Sampling(logit_bias={15: -100, 7: 2.5})),
        ({"logit_bias": [[15, False], [7, 2.5]]}, Sampling(logit_bias={15: -100, 7: 2.5})),
        ({"dry_sequence_breakers": '["\\n", ","]'}, Sampling(dry_sequence_breakers=("\n", ","))),
        ({"dry_sequence_breakers": ":,*"}, Sampling(dry_sequence_breakers=(":", "*"))),
        ({"nsigma": 2, "sampler_seed": 5}, Sampling(top_n_sigma=2, seed=5)),
        ({"samplers": ["top_k", "novel", "temp", "top_k"]}, Sampling(samplers=("top_k", "temperature"))),
        ({"samplers": "kt"}, Sampling(samplers=("top_k", "temperature"))),
        ({"do_sample": False, "temperature": 0.7}, Sampling(temperature=0)),
    ],
)
def test_samplers_are_read_in_each_spelling(fields, sampling):
    assert translate(**fields).sampling == sampling


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"max_tokens": -1}, None),
        ({"max_tokens": 5, "max_completion_tokens": 7}, 7),
        ({"max_tokens": -1, "n_predict": 9}, 9),
        ({"max_tokens": 2**53}, 2**31 - 1),
    ],
)
def test_the_token_limit_has_several_names(fields, limit):
    assert translate(**fields).max_tokens == limit


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"seed": 2**70}, "seed"),
        ({"repeat_last_n": 10**9}, "repeat_last_n"),
        ({"n": 0}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": [str(number) for number in range(65)]}, "stop"),
        ({"stop": "x" * 1001}, "stop"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (
            {"messages": user({"type": "image_url", "image_url": "data:,x"})},
            "messages[0].content[0].image_url",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"function_call": {"name": "f"}}, "function_call"),
        ({"functions": [{"name": "a<b"}]}, "functions"),
        ({"dry_sequence_breakers": "x" * 41}, "dry_sequence_breakers[0]"),
        ({"chat_template_kwargs": {"a": "x" * 20_000}}, "chat_template_kwargs"),
        ({"tools": [tool("a")], "tool_choice": tool("b")}, "tool_choice"),
        ({"tools": [tool("a"), {"function": {"name": "a", "description": "Another."}}]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
    ],
)
def test_a_bad_value_is_named(fields, param):
    error = refusal(translate, **fields)
    assert error.param == param
    assert error.code != "unsupported_parameter"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "ash"}}, "audio"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"stop_token_ids": [2]}, "stop_token_ids"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"messages": user({"type": "input_audio"})}, "messages[0].content[0]"),
        ({"messages": user("Read", {"type": "file", "file": {}})}, "messages[0].content[1]"),
        (
            {"messages": user({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}})},
            "messages[0].content[0].image_url",
        ),
        ({"guided_regex": r"(a)\1"}, "guided_regex"),
        ({"structured_outputs": {"json": {"$ref": "https://example.invalid/s"}}}, "structured_outputs.json"),
        ({"grammar": "root ::= ("}, "grammar"),
    ],
)
def test_what_cannot_be_honoured_is_named(fields, param):
    error = refusal(translate, **fields)
    assert (error.param, error.code) == (param, "unsupported_parameter")
    assert param in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"web_search_options": {"search_context_size": "low"}}, "web_search_options"),
        ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ({"chat_template": "{{ x }}"}, "chat_template"),
        ({"chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs.tools"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"best_of": 3}, "best_of"),
        ({"top_a": 0.2}, "top_a"),
        ({"banned_strings": ["delve"]}, "banned_strings"),
        ({"verbosity": "low"}, "verbosity"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
    ],
)
def test_a_preference_that_cannot_be_honoured_changes_nothing_but_under_strict_fields(fields, param):
    request = translate(**fields)
    assert [each.param for each in request.ignored] == [param]
    assert msgspec.structs.replace(request, ignored=()) == translate()
    error = refusal(under_strict_fields, request=request)
    assert (error.param, error.code) == (param, "unsupported_parameter")
    assert param in error.message


def test_a_client_cannot_set_what_was_ignored():
    assert translate(ignored=[{"param": "a", "why": "b"}]) == translate()


def test_neutral_and_unknown_fields_change_nothing():
    neutral = {"modalities": ["text"], "best_of": 1, "tfs_z": 1.0, "top_a": 0, "use_beam_search": False}
    unknown = {"store": True, "metadata": {"a": "b"}, "id_slot": 1, "novel": [1], "tool_choice": "auto"}
    assert translate(**neutral, **unknown) == translate()


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"response_format": {"type": "json_object"}}, Constraint("json", '{"type":"object"}')),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, Constraint("json", SOURCE)),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
            Constraint("json", SOURCE),
        ),
        (
            {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?"}},
            Constraint("json", SOURCE, " ?"),
        ),
        (
            {"structured_outputs": {"json": SOURCE, "disable_any_whitespace": True}},
            Constraint("json", SOURCE, ""),
        ),
        ({"guided_json": SOURCE, "guided_whitespace_pattern": " ?"}, Constraint("json", SOURCE, " ?")),
        ({"guided_json": SCHEMA, "json_schema": SCHEMA}, Constraint("json", SOURCE)),
        ({"structured_outputs": {"regex": r"\d+"}}, Constraint("regex", r"\d+")),
        ({"guided_regex": r"\d+"}, Constraint("regex", r"\d+")),
        ({"structured_outputs": {"choice": ["C++"]}}, Constraint("choice", '["C++"]')),
        ({"guided_choice": ["C++"]}, Constraint("choice", '["C++"]')),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, Constraint("grammar", 'root ::= "a"')),
        ({"guided_grammar": 'root ::= "a"'}, Constraint("grammar", 'root ::= "a"')),
        ({"grammar": 'root ::= "a"'}, Constraint("grammar", 'root ::= "a"')),
    ],
)
def test_constraints_are_read_in_each_spelling(fields, constraint):
    assert translate(**fields).constraint == constraint


def test_two_constraints_are_both_named():
    error = refusal(translate, response_format={"type": "json_object"}, guided_regex="a")
    assert "'response_format' and 'guided_regex'" in error.message


def test_a_repeated_tool_counts_once():
    assert translate(tools=[tool("a b"), tool("c"), tool("a b")]) == translate(tools=[tool("a b"), tool("c")])


def test_a_numeric_user_and_a_default_effort_are_read():
    assert translate(user=7, reasoning_effort="default") == translate(user="7")


def test_tool_choices():
    tools, a, b = [tool("a"), tool("b")], Tool("a"), Tool("b")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("b")]}}
    assert translate(tools=tools).toolset == Toolset((a, b))
    assert translate(tools=[{"function": {"name": "a", "strict": True}}]).toolset.tools[0].strict
    assert translate(tools=tools, tool_choice="none").toolset == Toolset((a, b), "none")
    assert translate(tools=tools, parallel_tool_calls=False).toolset == Toolset((a, b), parallel=False)
    assert translate(tools=tools, tool_choice=tool("b")).toolset == Toolset((a, b), "required", "b")
    assert translate(tools=tools, tool_choice=allowed).toolset == Toolset((b,), "required")


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning": {"effort": "low"}}, "low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "none"),
        ({"enable_thinking": True}, "medium"),
    ],
)
def test_thinking_is_switched_in_each_spelling(fields, effort):
    assert translate(**fields).reasoning_effort == effort


def test_names_for_the_caches_are_kept():
    request = translate(user="old", safety_identifier="new", prompt_cache_key="k", document_cache="d")
    assert (request.user, request.prompt_cache_key, request.document_cache) == ("new", "k", "d")


def test_images_keep_their_place_between_texts():
    text = {"type": "text", "text": "a"}
    messages = user(text, text, {"type": "image_url", "image_url": {"url": PNG, "detail": "low"}}, text)
    assert translate(messages=messages).messages == (Message("user", ("aa", Image(PNG), "a")),)


def test_a_legacy_function_result_answers_the_call_before_it():
    history = [
        {
            "role": "assistant",
            "function_call": {"name": "f", "arguments": {"x": 1}},
            "reasoning_content": "Hm",
        },
        {"role": "function", "name": "f", "content": "2"},
    ]
    call, result = translate(messages=history).messages
    assert call == Message("assistant", (), "", "Hm", (ToolCall(result.tool_call_id, "f", '{"x":1}'),))
    assert (result.role, result.text, bool(result.tool_call_id)) == ("tool", "2", True)


def test_other_greenlets_run_while_a_long_history_is_translated(monkeypatch):
    monkeypatch.setattr(reading, "yield_to_loop", gevent.sleep)
    turns = 0
    work = gevent.spawn(translate, messages=[{"role": "user", "content": "Hi"}] * 20_000)
    while not work.ready():
        turns += 1
        gevent.sleep()
    assert len(work.get().messages) == 20_000
    assert turns >= 20


WORDS = [
    "type",
    "function",
    "name",
    "role",
    "content",
    "user",
    "text",
    "json",
    "schema",
    "tools",
    "url",
    "",
    "1",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*WORDS, "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.sampled_from([*FIELDS, "messages"]), JSON)
@pytest.mark.slow
def test_any_value_is_taken_or_refused_with_a_400(field, value):
    try:
        request = translate(**{field: value})
    except GatewayError as error:
        assert error.status == 400
        request = error.message
    assert msgspec.json.encode(request)
