"""From a body to a Request, with no server."""

import json

import pytest

from llm_server.api.anthropic.request import MessagesBody, messages_request
from llm_server.api.fields.reading import read
from llm_server.generation import Image, Message, Tool, ToolCall, Toolset
from tests.support.wire import refusal, under_strict_fields

MARK = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "a", "input_schema": {"type": "object"}}]


def translate(**fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    return messages_request(read(json.dumps(body).encode(), MessagesBody), "tester")


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize("empty", [None, "", [], {}])
def test_null_empty_and_absent_mean_the_same_for_every_field(empty):
    names = {*MessagesBody.__struct_fields__, *MessagesBody.refused} - {"messages"}
    assert translate(**dict.fromkeys(names, empty)) == translate()


def test_an_agents_history_becomes_calls_and_results():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assistant = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        text("Looking", citations=None),
        {"type": "tool_use", "id": "1", "name": "a", "input": {"城市": "北京"}},
        {"type": "tool_use", "id": "2", "name": "a", "input": {}},
    ]
    turns = [
        {"role": "assistant", "content": assistant},
        user(text("And?"), {"type": "tool_result", "tool_use_id": "1", "content": [text("Sun"), image]}),
        user(
            {"type": "tool_result", "tool_use_id": "2", "content": "No", "is_error": True}, text("Be quick")
        ),
    ]
    calls = (ToolCall("1", "a", '{"城市":"北京"}'), ToolCall("2", "a", "{}"))
    assert translate(messages=turns).messages == (
        Message("assistant", ("Looking",), reasoning="Hm", tool_calls=calls),
        Message("tool", ("Sun", Image("data:image/png;base64,AAAA")), tool_call_id="1"),
        Message("tool", ("Error: No",), tool_call_id="2"),
        Message.of("user", "And?\n\nBe quick"),
    )


def test_a_text_document_is_its_title_and_text():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Sun"}}
    assert translate(messages=[user(document, text("Why?"))]).messages[0].text == "Notes\nSun\n\nWhy?"


def test_the_billing_line_that_changes_with_each_request_is_left_out():
    line = "x-anthropic-billing-header: cch=1fdf3;"
    plain = translate(system="Be brief")
    assert (
        translate(system=[text(line), text("Be brief")]) == translate(system=f"{line}\n\nBe brief") == plain
    )
    assert plain.messages[0] == Message.of("system", "Be brief")


@pytest.mark.parametrize(
    "fields",
    [
        MARK,
        {"system": [text("S", **MARK)]},
        {"tools": [TOOLS[0] | MARK]},
        {"messages": [user(text("U", **MARK))]},
    ],
)
def test_a_cache_mark_anywhere_asks_for_the_prompt_to_be_saved(fields):
    assert translate(**fields).prompt_cache_key
    assert not translate().prompt_cache_key


def test_a_last_reply_is_continued_and_a_tool_can_be_strict():
    assert translate(messages=[user(text("Hi")), {"role": "assistant", "content": "Well,"}]).continues
    assert not translate().continues
    assert translate(tools=[TOOLS[0] | {"strict": True}]).toolset.tools[0].strict


def test_tool_choices():
    tools = (Tool("a", parameters={"type": "object"}),)
    choices = [
        {"type": "none"},
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "a"},
    ]
    assert [translate(tools=TOOLS, tool_choice=choice).toolset for choice in choices] == [
        Toolset(tools, "none"),
        Toolset(tools, "required", parallel=False),
        Toolset(tools, "required", "a"),
    ]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "none"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 32000}}, "high"),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "high"),
    ],
)
def test_thinking_becomes_an_effort(fields, effort):
    assert translate(**fields).reasoning_effort == effort


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        (
            {"tools": [{"type": "bash_1", "name": "b"}], "tool_choice": {"type": "tool", "name": "b"}},
            "tools[0]",
        ),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"max_tokens": 0, "stream": True}, "max_tokens"),
        ({"messages": [user({"type": "image", "source": {"type": "url"}})]}, "messages[0].content[0].source"),
        (
            {"messages": [user({"type": "document", "source": {"type": "url"}})]},
            "messages[0].content[0].source",
        ),
        ({"output_config": {"format": {"schema": {"$ref": "#/nowhere"}}}}, "output_config.format"),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    assert refusal(lambda: under_strict_fields(translate(**fields))).param == param
