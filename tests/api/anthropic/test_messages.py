"""Anthropic's SDK through the whole gateway, on the scripted engine."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from llm_server.constraints.envelope import ANSWER
from tests.support.scripted import Reply
from tests.support.wire import strictly

HI = {"model": "chat", "max_tokens": 200, "messages": [{"role": "user", "content": "Hi"}]}
ADD = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}


@pytest.fixture
def sdk(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as sdk:
        yield sdk


def create(gateway, **fields):
    response = gateway.post("/v1/messages", HI | fields)
    assert response.status_code == 200, response.text
    return strictly(Message, response.json())


def events(gateway, **fields):
    frames = gateway.post("/v1/messages", HI | fields | {"stream": True}).content.decode().split("\n\n")[:-1]
    named = [frame.removeprefix("event: ").split("\ndata: ") for frame in frames if not frame.startswith(":")]
    parsed = [strictly(RawMessageStreamEvent, json.loads(data)) for _, data in named]
    assert [event.type for event in parsed] == [name for name, _ in named]
    return parsed


def streamed(sdk, **fields):
    with sdk.messages.stream(**HI | fields) as stream:
        return stream.get_final_message()


def test_a_reply_has_text_and_usage_with_either_way_of_sending_the_key(gateway):
    for key in ({"api_key": gateway.key}, {"auth_token": gateway.key}):
        with anthropic.Anthropic(base_url=gateway.url, **key) as sdk:
            message = sdk.messages.create(**HI, system=[{"type": "text", "text": "Be brief"}])
        assert (message.content[0].text, message.stop_reason) == (
            "Hello from the scripted engine.",
            "end_turn",
        )
        assert (message.usage.output_tokens, message._request_id[:4]) == (6, "req_")
    assert gateway.engine.requests[0].prompt.startswith("<|im_start|>system\nBe brief")


def test_usage_splits_the_prompt_into_read_and_reused(gateway, sdk):
    system = "word " * 300
    create(gateway, system=system)
    for usage in (create(gateway, system=system).usage, streamed(sdk, system=system).usage):
        assert usage.cache_read_input_tokens >= 300
        assert usage.input_tokens + usage.cache_read_input_tokens == len(gateway.engine.requests[0].tokens)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"max_tokens": 2}, ("max_tokens", None)),
        ({"stop_sequences": ["x", " the"]}, ("stop_sequence", " the")),
    ],
)
def test_the_stop_reason_is_the_true_one(gateway, sdk, fields, ending):
    for message in (create(gateway, **fields), streamed(sdk, **fields)):
        assert (message.stop_reason, message.stop_sequence) == ending
        assert message.content[0].text == "Hello from"


def test_thinking_is_a_block_before_the_text(gateway, sdk):
    gateway.engine.reply = Reply(["Four"], reasoning=["Two and two"])
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    assert [event.type.removeprefix("content_block_") for event in events(gateway, **thinking)] == [
        "message_start",
        *["start", "delta", "delta", "stop"],
        *["start", "delta", "stop"],
        "message_delta",
        "message_stop",
    ]
    for message in (create(gateway, **thinking), streamed(sdk, **thinking)):
        thought, answer = message.content
        assert (thought.thinking, bool(thought.signature), answer.text) == ("Two and two", True, "Four")
    assert gateway.engine.requests[0].body["chat_template_kwargs"]["enable_thinking"] is True


def test_tools_are_used_and_their_results_come_back(gateway, sdk):
    gateway.engine.reply = json.dumps(
        {"tool_calls": [{"name": "add", "arguments": {"a": a}} for a in (1, 2)]}
    )
    starts = [event for event in events(gateway, tools=[ADD]) if event.type == "content_block_start"]
    assert [(event.index, event.content_block.name) for event in starts] == [(0, "add"), (1, "add")]
    for message in (create(gateway, tools=[ADD]), streamed(sdk, tools=[ADD])):
        assert message.stop_reason == "tool_use"
        assert [block.input for block in message.content] == [{"a": 1}, {"a": 2}]

    gateway.engine.reply = json.dumps({ANSWER: "Three"})
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": "RESULT"} for block in message.content
    ]
    turns = [
        *HI["messages"],
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    assert sdk.messages.create(**HI | {"messages": turns}, tools=[ADD]).content[0].text == "Three"
    assert gateway.engine.requests[-1].prompt.count("RESULT") == 2


def test_a_call_that_the_limit_cuts_says_so(gateway):
    gateway.engine.reply = ['{"tool_calls": [{"name": "add", "arguments": {"a', '": 1}}]}']
    message = create(gateway, tools=[ADD], max_tokens=1)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_no_tokens_warms_the_prompt_and_writes_nothing(gateway):
    message = create(gateway, max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert gateway.engine.requests[0].written == 1


def test_the_count_is_the_engines_and_is_never_trimmed(gateway, sdk):
    gateway.engine.reply = json.dumps({ANSWER: "Hi"})
    fields = {"model": "chat", "messages": HI["messages"], "system": "Be brief", "tools": [ADD]}
    count = strictly(MessageTokensCount, gateway.post("/v1/messages/count_tokens", fields).json())
    assert not gateway.engine.requests
    create(gateway, **fields)
    assert count.input_tokens == len(gateway.engine.requests[0].tokens)
    turns = [{"role": role, "content": "word " * 100} for _ in range(30) for role in ("assistant", "user")]
    assert sdk.messages.count_tokens(model="chat", messages=turns).input_tokens > 6000


@pytest.mark.parametrize(
    ("path", "fields", "options", "status", "kind"),
    [
        ("", {"messages": []}, {}, 400, "invalid_request_error"),
        ("", {}, {"key": "sk-wrong"}, 401, "authentication_error"),
        ("/count_tokens", {"model": "other"}, {}, 404, "not_found_error"),
        ("/batches", {}, {}, 404, "not_found_error"),
    ],
)
def test_errors_have_anthropics_shape(gateway, path, fields, options, status, kind):
    response = gateway.post(f"/v1/messages{path}", HI | fields, **options)
    error = strictly(ErrorResponse, response.json())
    assert (response.status_code, error.error.type) == (status, kind)
    assert error.request_id == response.headers["x-request-id"]


def test_a_stream_that_cannot_fit_is_a_400_in_the_words_that_clients_know(sdk):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        streamed(sdk, system="word " * 3000)


def test_a_stream_that_fails_midway_raises(gateway, sdk):
    gateway.engine.fault, gateway.engine.fault_after, gateway.engine.pace = "error", 3, 0.02
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        streamed(sdk)
