"""Requests that vLLM refuses or gets wrong unless the adapter takes care."""

import itertools
import json

import pytest

from llm_server.errors import EngineError
from llm_server.generation import (
    Call,
    Constraint,
    Message,
    Placement,
    Sampling,
    Tool,
    Toolset,
    Work,
    collect,
)
from llm_server.prompt.instruct import ENGINE_STOPS
from llm_server.prompt.reply import read_reply

HI = (Message.of("user", "Hi"),)
TEXT = {"type": "string"}


def exchange(engine, backend, info, call):
    """The result, and the body that the engine got."""
    return collect(backend.generate(call, info, Placement())), engine.requests[-1].body


def test_quote_before_a_hex_letter_is_escaped_so_that_xgrammar_reads_it(scripted):
    call = Call(HI, constraint=Constraint("grammar", r'root ::= "{\"city\":1}"'))
    _, body = exchange(*scripted("vllm"), call)
    assert body["structured_outputs"] == {"grammar": 'root ::= "{\\u0022city\\u0022:1}"\n'}


@pytest.mark.parametrize("kind", ["vllm", "openai"])
def test_strict_is_passed_on(scripted, kind):
    call = Call(HI, toolset=Toolset((Tool("a", strict=True), Tool("b"))))
    _, body = exchange(*scripted(kind, has_tools=True), call)
    assert [tool["function"].get("strict") for tool in body["tools"]] == [True, None]


@pytest.mark.parametrize("kind", ["vllm", "openai"])
@pytest.mark.parametrize(
    ("stops", "instruct", "text"),
    [(("v", "q", "x", "y", "two"), False, "one "), (("v", "q", "x"), True, "one two")],
)
def test_stop_strings_past_the_fourth_are_matched_by_the_gateway(scripted, kind, stops, instruct, text):
    engine, backend, info = scripted(kind, reply="one two\n### INSTRUCTION: three")
    call = Call(prompt="a", max_tokens=50, stop=stops + ENGINE_STOPS * instruct)
    work = Work((call,), stop=stops, instruct=instruct)
    result = collect(read_reply(backend.generate(call, info, Placement()), call, work))
    assert (result.choices[0].text, len(engine.requests[-1].body["stop"])) == (text, 4)


def test_reasoning_in_the_history_is_counted(scripted):
    engine, backend, info = scripted("vllm")
    call = Call((*HI, Message("assistant", ("Yes",), reasoning="word " * 300), *HI))
    result, _ = exchange(engine, backend, info, call)
    assert backend.count(call, info) == result.usage.prompt_tokens > 300


def test_raw_reply_with_no_limit_may_fill_the_context(scripted):
    result, _ = exchange(*scripted("vllm", context=64, reply=itertools.repeat(" x")), Call(prompt="a b c"))
    assert result.usage.completion_tokens == 61


def test_samplers_are_brought_within_its_ranges(scripted):
    engine, backend, info = scripted("vllm")
    call = Call(HI, max_tokens=2, sampling=Sampling(top_p=0, min_tokens=9, temperature=2))
    _, body = exchange(engine, backend, info, call)
    assert (body["top_k"], body["min_tokens"], backend.lacking(call)) == (1, 2, [])
    [left_out] = backend.lacking(Call(HI, sampling=Sampling(temperature=2.1)))
    assert left_out.param == "temperature"


@pytest.mark.parametrize(
    ("schema", "form"),
    [
        (
            {"type": "object", "properties": {"format": TEXT | {"enum": ["a"]}}, "required": ["format"]},
            "json",
        ),
        ({"type": "array", "items": {"anyOf": [TEXT | {"maxLength": 9}, {"type": "null"}]}}, "json"),
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "grammar"),
        ({"type": "array", "items": TEXT | {"format": "file-path"}}, "grammar"),
        ({"$ref": "#/$defs/a", "$defs": {"a": TEXT | {"pattern": "^(?=.*7)[0-9]{5}$"}}}, "grammar"),
        ({"type": "integer", "enum": [1, "a"]}, "grammar"),
        ({"type": "object", "required": ["unlisted"]}, "grammar"),
    ],
)
def test_schema_that_it_would_refuse_or_not_enforce_is_sent_as_a_grammar(scripted, schema, form):
    _, body = exchange(*scripted("vllm"), Call(HI, constraint=Constraint("json", json.dumps(schema))))
    assert [*body["structured_outputs"]] == [form]


def test_it_is_down_while_it_sleeps(scripted):
    engine, backend, info = scripted("vllm", asleep=False)
    engine.asleep = True
    for look in (backend.probe, lambda: backend.check(info)):
        with pytest.raises(EngineError) as raised:
            look()
        assert raised.value.down and "asleep" in raised.value.detail
    engine.asleep = False
    assert backend.check(info)


def test_one_that_cannot_sleep_is_asked_only_once(scripted):
    engine, backend, info = scripted("vllm")
    assert backend.check(info) and engine.paths.count("/is_sleeping") == 1
