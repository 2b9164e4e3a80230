import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.constraints.envelope import ANSWER, CALLS
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import (
    Constraint,
    Done,
    Finish,
    Logprob,
    Reasoning,
    Text,
    ToolCallPart,
    Usage,
    collect,
)
from llm_server.prompt.instruct import MARKERS
from llm_server.prompt.reply import read_reply
from tests.prompt.conversations import WEATHER, engine, prepared, user

USAGE = Usage(21, 9, 5)
STOPPED = Finish("stop")
INSTRUCT = {"model": {"prompt_format": "instruct"}}
CHUNKING = st.lists(st.integers(1, 9), min_size=1, max_size=5)


def chunks(text, sizes):
    at = 0
    for size in itertools.cycle(sizes):
        if at >= len(text):
            return
        yield text[at : at + size]
        at += size


def engine_reply(text, sizes=(1,), finish=STOPPED, logprobs=False):
    for piece in chunks(text, sizes):
        yield Text(piece, logprobs=(Logprob(piece, -1),) if logprobs else ())
    yield finish
    yield Done(USAGE)


def read(events, count=None, **options):
    work = prepared([user("Hi")], **options).work
    return read_reply(events, work.calls[0], work, count)


def choice_of(events, **options):
    got = list(read(events, **options))
    assert [type(event) for event in got[-2:]] == [Finish, Done]
    assert not any(isinstance(event, Finish | Done) for event in got[:-2])
    return collect(got).choices[0]


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end - len(stop)], stop
    return text, ""


def test_reply_with_nothing_to_filter_is_not_wrapped():
    events = engine_reply("Hello")
    assert read(events, model={"think_tags": "text"}) is events


def test_plain_chat_runs_none_of_our_code_once_its_opening_is_known():
    pieces = list(engine_reply("Hello" * 20))
    events, called = read(iter(pieces)), []
    opening = list(itertools.islice(events, 2))
    sys.setprofile(lambda frame, kind, _: kind == "call" and called.append(frame.f_code.co_name))
    try:
        rest = list(events)
    finally:
        sys.setprofile(None)
    assert opening + rest == pieces
    assert called == []


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.text("ab\n好", max_size=30), st.lists(st.text("ab\n好", min_size=1, max_size=4), min_size=1), CHUNKING
)
def test_no_part_of_a_stop_string_passes_at_any_chunking(text, stops, sizes):
    for logprobs in (False, True):
        choice = choice_of(engine_reply(text, sizes, logprobs=logprobs), stop=tuple(stops))
        assert (choice.text, choice.stop) == first_stop(text, stops)
    tokens = [logprob.token for logprob in choice.logprobs]
    assert tokens == list(chunks(text, sizes))[: len(list(chunks(choice.text, sizes)))]


def test_held_text_keeps_its_own_logprobs_and_is_released_once_it_is_decided():
    source = engine_reply("xabyz", logprobs=True)
    events = read(source, stop=("abc",))
    assert list(itertools.islice(events, 4)) == [Text(each, 0, (Logprob(each, -1),)) for each in "xaby"]
    assert next(source).text == "z"


def test_logprobs_of_a_token_that_is_part_of_a_character_are_kept():
    half, rest = Text("", 0, (Logprob("\\xe5", -1),)), Text("好", 0, (Logprob("\\xa5\\xbd", -2),))
    events = [half, rest, Text(" "), half, rest, STOPPED, Done(USAGE)]
    choice = choice_of(iter(events), stop=(" x",), **INSTRUCT)
    assert (choice.text, [each.logprob for each in choice.logprobs]) == ("好 好", [-1, -2, -1, -2])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("### ASSISTANT: Hello", "Hello"),
        ("\n\n### RESPONSE:\n### ASSISTANT: Hello", "Hello"),
        ("Hello\n\n### USER: more\n\n### ASSISTANT: no", "Hello"),
        ("### RESPONSE: Hello\n### RESPONSE: again", "Hello"),
        (
            "### Steps\n1. Go\n\n### Response: 200\n\n### USERS",
            "### Steps\n1. Go\n\n### Response: 200\n\n### USERS",
        ),
        ("###", "###"),
        ("### ASSISTANT:", ""),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 99])
def test_instruct_reply_is_one_turn_without_its_marker(written, expected, size):
    choice = choice_of(engine_reply(written, [size]), **INSTRUCT)
    assert (choice.text, choice.finish, choice.stop) == (expected, "stop", "")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*MARKERS, "\n", " ", "#", "### ", "Steps", "USER", ":"]), max_size=9), CHUNKING
)
def test_instruct_reply_is_the_same_at_any_chunking(pieces, sizes):
    text = expected = "".join(pieces)
    while (expected := expected.lstrip()).startswith(MARKERS):
        expected = expected.split(":", 1)[1]
    expected = first_stop(expected, MARKERS)[0].rstrip()
    for logprobs in (False, True):
        assert choice_of(engine_reply(text, sizes, logprobs=logprobs), **INSTRUCT).text == expected


def test_engine_gets_no_marker_that_would_empty_a_reply_which_opens_with_its_own():
    stops = prepared([user("Hi")], **INSTRUCT).work.calls[0].stop
    assert first_stop("\n### ASSISTANT: a\n### RESPONSE: b\n\n### USER:", stops)[0].endswith("b\n")


@pytest.mark.parametrize(("hit", "named"), [("END", "END"), ("\n### USER:", "")])
def test_only_the_callers_stop_string_is_named(hit, named):
    choice = choice_of(engine_reply("Hello\n", finish=Finish("stop", hit)), stop=("END",), **INSTRUCT)
    assert (choice.text, choice.stop) == ("Hello", named)


def test_reply_cut_by_its_limit_keeps_all_its_text():
    choice = choice_of(engine_reply("a\n\n### US", finish=Finish("length")), **INSTRUCT)
    assert (choice.text, choice.finish) == ("a\n\n### US", "length")


def test_usage_is_the_engines_when_it_ends_soon_after_the_cut():
    result = collect(read(engine_reply("a\n### ASSISTANT: b", finish=Finish("length")), **INSTRUCT))
    assert (result.choices[0].finish, result.usage) == ("stop", USAGE)


def test_engine_that_runs_on_after_the_cut_is_stopped_and_still_counts_the_prompt():
    source = engine_reply("a\n### ASSISTANT:" + "b" * 1000)
    usage = collect(read(source, count=lambda call: 77, **INSTRUCT)).usage
    assert source.gi_frame is None
    assert usage.prompt_tokens == 77
    assert 16 <= usage.completion_tokens <= 30


def test_engine_failure_is_passed_on_only_before_the_cut():
    def failing(text):
        yield Text(text)
        raise EngineError(502, "engine_error", "cut off")

    assert choice_of(failing("a END"), stop=("END",)).text == "a "
    with pytest.raises(EngineError):
        list(read(failing("a EN"), stop=("END",)))


def test_reply_that_lacks_its_end_is_not_given_one():
    assert list(read(iter([Text("a"), STOPPED]), **INSTRUCT)) == [Text("a"), STOPPED]


def test_closing_the_reply_closes_the_engines_stream():
    source = engine_reply("Hello there")
    events = read(source, **INSTRUCT)
    next(events)
    events.close()
    assert source.gi_frame is None


def test_reasoning_and_native_calls_are_not_searched_for_stop_strings():
    events = [Reasoning("END"), ToolCallPart(0, '{"city": "END"}', "id", "weather"), Text("so END more")]
    options = {"engines": [engine(has_tools=True)], "toolset": WEATHER, "stop": ("END",)}
    choice = choice_of(iter([*events, STOPPED, Done(USAGE)]), **options)
    assert (choice.reasoning, choice.text, choice.finish) == ("END", "so ", "tool_calls")
    assert choice.tool_calls[0].arguments == '{"city": "END"}'


def test_constrained_reply_keeps_its_markers_and_stop_strings_and_is_checked():
    text = " ### USER: END\n"
    options = {"constraint": Constraint("choice", json.dumps([text])), "stop": ("END",), **INSTRUCT}
    assert choice_of(engine_reply(text), **options).text == text
    with pytest.raises(GatewayError):
        list(read(engine_reply("other"), **options))


def test_stop_strings_cut_a_described_answer_but_never_a_described_call():
    options = {"toolset": WEATHER, "stop": ("END", "}"), **INSTRUCT}
    arguments = {"city": "END\n### USER:"}
    called = choice_of(
        engine_reply(json.dumps({CALLS: [{"name": "weather", "arguments": arguments}]})), **options
    )
    assert (called.finish, json.loads(called.tool_calls[0].arguments)) == ("tool_calls", arguments)
    answered = choice_of(engine_reply(json.dumps({ANSWER: "Sunny END later"})), **options)
    assert (answered.text, answered.stop) == ("Sunny ", "END")
