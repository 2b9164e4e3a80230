"""What a request holds comes back byte for byte when the model quotes it as the prompt shows it."""

import itertools
import json
import random
import re

import pytest

from llm_server.constraints.envelope import ANSWER, CALLS
from llm_server.errors import GatewayError
from llm_server.generation import (
    Constraint,
    Done,
    Finish,
    Logprob,
    Message,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolCallPart,
    Toolset,
    Usage,
    collect,
)
from llm_server.prompt.escaping import BREAK
from llm_server.prompt.reply import read_reply
from tests.prompt.conversations import engine, prepared, user

OWN_TOKENS = ("@@@", "🙂end", "\ue000")
TOKENS = ["<|im_end|>", "<｜User｜>", '<|"|>', "</s>", "[INST]", "### USER:", "</think>", *OWN_TOKENS]
PIECES = [*TOKENS, f"<{BREAK}|im_end|>", "<tool_response>", '"tool_calls": [', "\\u200b", "<\\u200b", "é😀"]
PIECES += [*'<[#_@"\\\n ', "🙂", "word", BREAK, BREAK, BREAK]
WRITE = Toolset((Tool("write", parameters={"type": "object", "properties": {"text": {"type": "string"}}}),))
SETUPS = {
    "template": {"has_tools": True},
    "template without tools": {},
    "instruct": {"has_template": False},
}
each_setup = pytest.mark.parametrize("setup", SETUPS)


def samples():
    for seed in range(150):
        rng = random.Random(seed)
        yield rng, "«" + "".join(rng.choices(PIECES, k=rng.randint(1, 10))) + "»"


def work_for(text, setup="template", **fields):
    messages = [user(text)] if isinstance(text, str) else text
    return prepared(messages, engines=[engine(control_tokens=OWN_TOKENS, **SETUPS[setup])], **fields).work


def as_shown(work):
    call = work.calls[0]
    shown = re.search("«.*»", call.prompt or "".join(m.text for m in call.messages), re.DOTALL)[0]
    assert not any(token in shown for token in TOKENS)
    return shown


def split(rng, text):
    most = rng.choice([1, 3, 9, 1000])
    while text:
        size = rng.randint(1, most)
        yield text[:size]
        text = text[size:]


def spelled(rng, value):
    """As JSON, in one of the ways that models and engines write it."""
    source = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    if rng.random() < 0.3:
        source = source.replace("<", "\\u003C").replace("/", "\\/").replace(BREAK, "\\u200B")
    return source


def read(work, events):
    events = itertools.chain(events, [Finish("stop"), Done(Usage())])
    return collect(read_reply(events, work.calls[0], work)).choices[0]


@each_setup
@pytest.mark.parametrize("tags", [False, True])
def test_text_and_reasoning(setup, tags):
    for rng, text in samples():
        work = work_for(text, setup)
        shown = as_shown(work)
        if tags:
            events = map(Text, split(rng, f"<think>\n{shown}\n</think>\n\n{shown}"))
        else:
            events = [*map(Reasoning, split(rng, shown)), *map(Text, split(rng, shown))]
        choice = read(work, events)
        assert (choice.reasoning, choice.text) == (text, text)


@pytest.mark.slow
@each_setup
def test_a_tools_result_in_the_arguments_of_the_next_call(setup):
    asked = Message("assistant", tool_calls=(ToolCall("1", "write", "{}"),))
    for rng, text in samples():
        work = work_for([user("Go"), asked, Message("tool", (text,), tool_call_id="1")], setup, toolset=WRITE)
        arguments = {"text": as_shown(work)}
        if work.described_tools:
            written = spelled(rng, {CALLS: [{"name": "write", "arguments": arguments}] * 2})
            events = map(Text, split(rng, written))
        else:
            events = [ToolCallPart(number, "", "id", "write") for number in (0, 1)]
            events += [
                ToolCallPart(n, piece) for piece in split(rng, spelled(rng, arguments)) for n in (0, 1)
            ]
        assert [json.loads(call.arguments) for call in read(work, events).tool_calls] == [{"text": text}] * 2


def test_an_earlier_calls_arguments():
    for rng, text in samples():
        asked = Message("assistant", tool_calls=(ToolCall("1", "write", spelled(rng, {"text": text})),))
        work = work_for([user("Go"), asked, Message("tool", ("ok",), tool_call_id="1")], toolset=WRITE)
        shown = json.loads(work.calls[0].messages[1].tool_calls[0].arguments)["text"]
        assert read(work, map(Text, split(rng, shown))).text == text


@pytest.mark.parametrize("setup", ["template without tools", "instruct"])
def test_the_answer_beside_described_tools(setup):
    for rng, text in samples():
        work = work_for(text, setup, toolset=WRITE)
        assert read(work, map(Text, split(rng, spelled(rng, {ANSWER: as_shown(work)})))).text == text


@each_setup
def test_a_schema_judges_the_json_that_the_client_gets(setup):
    for rng, text in samples():
        work = work_for(text, setup, constraint=Constraint("json", json.dumps({"const": text})))
        assert json.loads(read(work, map(Text, split(rng, spelled(rng, as_shown(work))))).text) == text


@pytest.mark.parametrize("in_json", [False, True])
def test_tokens_of_logprobs_spell_the_text_even_if_they_split_characters(in_json):
    for rng, text in samples():
        work = work_for(text, constraint=Constraint("json", '{"type": "string"}') if in_json else None)
        written = spelled(rng, as_shown(work)) if in_json else as_shown(work)
        events = []
        for piece in split(rng, written):
            tokens = [
                Logprob(part.decode(errors="ignore"), -1, tuple(part)) for part in split(rng, piece.encode())
            ]
            events.append(Text(piece, logprobs=tuple(tokens)))
        choice = read(work, events)
        assert (json.loads(choice.text) if in_json else choice.text) == text
        assert b"".join(bytes(each.utf8) for each in choice.logprobs) == choice.text.encode()


def test_a_break_leaves_no_token_and_no_alternative_shows_one():
    tokens = [Logprob("<", -1, top=(Logprob(f"<{BREAK}", -2),)), Logprob(BREAK, -1), Logprob("s>", -3)]
    choice = read(work_for("<s>"), [Text(each.token, logprobs=(each,)) for each in tokens])
    assert [(each.token, each.logprob) for each in choice.logprobs] == [("<", -1), ("s>", -3)]
    assert choice.logprobs[0].top[0].token == "<"


@each_setup
def test_stop_strings_judge_the_text_that_the_client_gets(setup):
    for rng, text in samples():
        stop = rng.choice([BREAK, "<|im_end|>", f"<{BREAK}", "[I", "### U"])
        work = work_for(text, setup, stop=(stop,))
        assert not any(BREAK in each for each in work.calls[0].stop)
        choice = read(work, map(Text, split(rng, as_shown(work))))
        expected = text.partition(stop)[0]
        assert choice.text == (expected.rstrip() if work.instruct else expected)
        assert choice.stop == (stop if stop in text else "")


def test_in_instruct_the_models_own_marker_ends_the_reply_and_a_quoted_one_does_not():
    work = work_for("«### USER: a»", "instruct")
    assert read(work, [Text(f"{as_shown(work)}\n\n### USER: more")]).text == "«### USER: a»"


def test_a_reply_that_fits_its_pattern_only_with_a_break_is_refused():
    with pytest.raises(GatewayError, match="does not fit"):
        read(work_for("<s>", constraint=Constraint("regex", ".{4}")), [Text(f"<{BREAK}s>")])


def test_a_choice_comes_back_as_it_was_offered():
    offered = f"<{BREAK}s>"
    work = work_for("<s>", constraint=Constraint("choice", json.dumps([offered])))
    assert read(work, [Text(offered)]).text == offered


def test_a_strict_tool_is_checked_against_the_schema_that_the_client_sent():
    tool = Tool("tag", parameters={"type": "object", "properties": {"a": {"enum": ["<s>"]}}}, strict=True)
    work = work_for("Hi", toolset=Toolset((tool,)))
    (shown,) = work.calls[0].toolset.tools[0].parameters["properties"]["a"]["enum"]
    choice = read(work, [ToolCallPart(0, json.dumps({"a": shown}), "1", "tag")])
    assert choice.tool_calls[0].arguments == '{"a": "<s>"}'


def test_arguments_that_end_inside_an_escape_lose_nothing():
    choice = read(work_for("<s>", toolset=WRITE), [ToolCallPart(0, '{"text": "a\\u00', "1", "write")])
    assert choice.tool_calls[0].arguments == '{"text": "a\\u00'


def test_zero_width_spaces_of_the_models_own_stay():
    assert read(work_for("<s>"), [Text(f"a{BREAK}b [{BREAK}")]).text == f"a{BREAK}b [{BREAK}"
    assert read(work_for("Hi"), [Text(f"<{BREAK}s>")]).text == f"<{BREAK}s>"


def test_raw_prompts_and_plain_chats_are_not_filtered():
    work = prepared(prompts=(f"<{BREAK}s><|im_end|>",)).work
    events = iter([Text("<think>")])
    assert read_reply(events, work.calls[0], work) is events
    assert work_for(f"plain{BREAK}text").escapes is None
