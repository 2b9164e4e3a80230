"""Content of any type, as chat and Anthropic Messages translate it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.api.anthropic.request import MessagesBody, messages_request
from llm_server.api.fields.reading import read
from llm_server.api.openai.chat import ChatBody, chat_request
from llm_server.generation import Image, Message, ToolCall
from tests.support.wire import refusal

GO_ON = {"role": "user", "content": "Go on"}
URL = "https://example.invalid/a"
PIXEL = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
UNREADABLE = [
    ({"type": "image_url", "image_url": {"url": URL}}, f"[image omitted: {URL} was not fetched]"),
    ({"type": "image", "source": {"type": "url", "url": URL}}, f"[image omitted: {URL} was not fetched]"),
    ({"type": "image_url", "image_url": "data:,x"}, "[image omitted]"),
    ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "[audio omitted]"),
    ({"type": "video_url", "video_url": {"url": URL}}, "[video omitted]"),
    ({"type": "file", "file": {"file_id": "f1"}}, "[file omitted: its data was not sent]\n\n"),
    (
        {"type": "document", "source": {"type": "url", "url": URL}},
        f"[file omitted: {URL} was not fetched]\n\n",
    ),
]


def chat(*messages):
    return chat_request(read(json.dumps({"messages": messages}).encode(), ChatBody), "tester").messages


def anthropic(*messages):
    return messages_request(
        read(json.dumps({"messages": messages}).encode(), MessagesBody), "tester"
    ).messages


def turn(role, *parts):
    return {"role": role, "content": parts}


DIALECTS = pytest.mark.parametrize("translate", [chat, anthropic])


@DIALECTS
@pytest.mark.parametrize(("part", "note"), UNREADABLE)
def test_unreadable_media_are_a_note_in_history_and_refused_in_the_newest_message(translate, part, note):
    assert translate(turn("user", part), turn("assistant", "No"), GO_ON)[0] == Message.of("user", note)
    error = refusal(lambda: translate(GO_ON, turn("user", part)))
    assert error.param.startswith("messages[1].content[0]")


def test_media_that_an_agent_sends_after_a_tools_result_are_history():
    part, note = UNREADABLE[0]
    assert chat({"role": "tool", "content": "Read"}, turn("user", part))[-1].text == note
    assert anthropic(turn("user", {"type": "tool_result", "tool_use_id": "1"}, part))[-1].text == note


@DIALECTS
@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "input_text", "text": "Hi"}, "Hi"),
        ({"text": "Hi"}, "Hi"),
        ({"type": "cache_point", "id": "7"}, "[cache_point omitted]"),
        ({"type": "memo", "text": {"value": "Hi"}, "source": 3}, "[memo]\nvalue: Hi\nsource: 3\n"),
        ({"type": "chart", "data": "QUJD" * 100, "axes": ["x", "y"]}, '[chart]\naxes: ["x","y"]\n'),
        ({"type": "file", "file": {"filename": "a.txt", "file_data": "SGk="}}, "a.txt\nHi\n\n"),
        (
            {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tides"}},
            "[server_tool_use]\nname: web_search\nquery: tides\n",
        ),
        (
            {
                "type": "web_search_tool_result",
                "tool_use_id": "s1",
                "content": [{"type": "web_search_result", "title": "Tides", "encrypted_content": "x"}],
            },
            "[web_search_tool_result]\ntitle: Tides\n",
        ),
        (
            {
                "type": "web_fetch_tool_result",
                "content": {"content": [PIXEL, {"type": "text", "text": "Ebb"}]},
            },
            "[web_fetch_tool_result]\n[image omitted]\nEbb\n",
        ),
    ],
)
def test_a_part_of_any_type_is_its_text(translate, part, text):
    for role in ("user", "assistant", "system"):
        assert translate(turn(role, part)) == (Message.of(role, text),)


@DIALECTS
def test_an_unknown_role_is_named_in_a_user_message(translate):
    assert translate({"role": "critic", "content": "Too long"}) == (Message.of("user", "[critic]\nToo long"),)


@DIALECTS
def test_an_image_is_not_merged_into_the_users_next_message(translate):
    picture = Message("user", (Image("data:image/png;base64,AAAA"),))
    assert translate(turn("user", PIXEL), GO_ON) == (picture, Message.of("user", "Go on"))


def test_a_result_that_is_plain_data_stays_json():
    data = {"id": 7, "status": "late"}
    assert json.loads(chat({"role": "tool", "content": data})[0].text) == data
    assert json.loads(anthropic(turn("user", {"type": "tool_result", "content": data}))[0].text) == data


def test_a_document_of_blocks_keeps_its_images():
    document = {"type": "document", "title": "Map", "source": {"type": "content", "content": [PIXEL]}}
    assert anthropic(turn("user", document))[0].parts == (
        "Map\n",
        Image("data:image/png;base64,AAAA"),
        "\n\n",
    )


def test_calls_of_other_kinds_and_spoken_replies_reach_the_model():
    calls = [
        {"id": 1, "type": "custom", "custom": {"name": "patch", "input": "+a"}},
        {"id": "2", "type": "code_interpreter", "code_interpreter": {"code": "1+1"}},
        {},
    ]
    reply = {"role": "assistant", "tool_calls": calls, "audio": {"id": "a1", "transcript": "Hello"}}
    text, call = "Hello\n[code_interpreter]\ncode: 1+1\n", ToolCall("1", "patch", '{"input":"+a"}')
    assert chat(reply) == (Message("assistant", (text,), tool_calls=(call,)),)


KINDS = [
    "text",
    "image",
    "image_url",
    "document",
    "file",
    "audio",
    "tool_use",
    "tool_result",
    "thinking",
    "new",
]
KEYS = ["type", "text", "source", "content", "file", "data", "url", "name", "input", "function", "thinking"]
VALUES = st.recursive(
    st.sampled_from([None, True, 3, "", "word", *KINDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)
FIELDS = st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4)


@pytest.mark.slow
@DIALECTS
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["user", "assistant", "tool", "system"]), st.sampled_from(KINDS), FIELDS)
def test_no_shape_of_part_or_call_in_history_is_an_error(translate, role, kind, fields):
    part = {"type": kind} | fields
    messages = translate(turn(role, part) | {"tool_calls": [part]}, turn("assistant", "Yes"), GO_ON)
    assert messages[-1] == Message.of("user", "Go on")
    assert all(part and isinstance(part, str | Image) for message in messages for part in message.parts)
