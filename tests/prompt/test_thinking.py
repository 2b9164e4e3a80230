import pytest

from llm_server.generation import Constraint, Done, Finish, Reasoning, Text, ToolCallPart, Usage, collect
from llm_server.prompt.reply import read_reply
from tests.prompt.conversations import WEATHER, assistant, engine, prepared, user

THOUGHT = "<think>Hm.</think>\n\n4"


def read(events, messages=None, **options):
    work = prepared([user("Hi")] if messages is None else messages, **options).work
    got = list(read_reply(iter([*events, Finish("stop"), Done(Usage())]), work.calls[0], work))
    assert [type(event) for event in got[-2:]] == [Finish, Done]
    choice = collect(got).choices[0]
    return choice.reasoning, choice.text


@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        (THOUGHT, "Hm.", "4"),
        ("\n<think>\na\n\nb </thin <\n</think> 4 </think>", "a\n\nb </thin <", "4 </think>"),
        ("<think>\n\n</think>\n\n    pass\n", "", "    pass\n"),
        ("<think>Cut off </thi", "Cut off </thi", ""),
        ("<think>a</think>\n", "a", ""),
        ("Use <think>a</think>", "", "Use <think>a</think>"),
        (" <thinker>", "", " <thinker>"),
        (" <thi", "", " <thi"),
    ],
)
def test_opening_block_becomes_reasoning_in_any_split(written, reasoning, text):
    for size in range(1, len(written) + 1):
        pieces = [Text(written[at : at + size]) for at in range(0, len(written), size)]
        assert read(pieces) == (reasoning, text)


@pytest.mark.parametrize(
    "options",
    [
        {"model": {"think_tags": "text"}},
        {"messages": [], "prompts": ("Hi",)},
        {"messages": [user("Hi"), assistant("The tags: ")]},
        {"constraint": Constraint("regex", r"<think>.*</think>\s*\d")},
    ],
)
def test_block_stays_text(options):
    assert read([Text(THOUGHT)], **options) == ("", THOUGHT)


def test_block_stays_text_after_reasoning_that_the_engine_parsed():
    assert read([Reasoning("So."), Text(THOUGHT)]) == ("So.", THOUGHT)


@pytest.mark.parametrize(
    "options",
    [
        {"model": {"prompt_format": "instruct"}},
        {"stop": ("Hm",)},
        {"constraint": Constraint("json", '{"type": "integer"}')},
    ],
)
def test_only_the_answer_is_judged(options):
    assert read([Text(THOUGHT)], **options) == ("Hm.", "4")


def test_block_may_come_before_tools_of_either_kind():
    assert read([Text('<think>Hm.</think>{"final_answer": "4"}')], toolset=WEATHER) == ("Hm.", "4")
    events = [Text("<think>Hm.</think>\n"), ToolCallPart(0, "{}", "1", "weather")]
    assert read(events, toolset=WEATHER, engines=[engine(has_tools=True)]) == ("Hm.", "")
