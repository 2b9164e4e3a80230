import json

import openai
import pydantic
import pytest
from openai.types.responses import Response

from tests.support.scripted import Reply
from tests.support.stored import checked, events_of, refused, respond, send, text_of

HELLO = "Hello from the scripted engine."
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
ADD = {"type": "function", "name": "add", "parameters": NUMBERS, "strict": False}


def calling(*calls):
    return json.dumps({"tool_calls": [{"name": name, "arguments": given} for name, given in calls]})


def without_ids(items):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in items]


def test_response_has_the_text_the_usage_and_the_settings(gateway, client):
    raw = client.responses.with_raw_response.create(
        model="chat", input="Hi", instructions="Be brief.", temperature=0.5, metadata={"run": "7"}
    )
    checked(Response, json.loads(raw.text))
    response, seen = raw.parse(), gateway.engine.requests[0]
    assert (response.output_text, response.status, response.metadata) == (HELLO, "completed", {"run": "7"})
    assert response.usage.input_tokens == len(seen.tokens)
    assert response.usage.output_tokens == gateway.engine.count(HELLO)
    assert seen.body["temperature"] == response.temperature == 0.5
    assert [(each["role"], each["content"]) for each in seen.body["messages"]] == [
        ("system", "Be brief."),
        ("user", "Hi"),
    ]


def test_stream_has_every_event_in_order_and_the_same_items_as_a_whole_response(gateway):
    gateway.engine.reply = Reply(["Hel", "lo 世界"], reasoning=["Hm", "m"])
    events = list(events_of(send(gateway, stream=True)))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    assert [name for name, before in zip(names, ["", *names], strict=False) if name != before] == [
        "created",
        "in_progress",
        *[
            name
            for stream in ("reasoning_text", "output_text")
            for name in (
                *("output_item.added", "content_part.added", f"{stream}.delta"),
                *(f"{stream}.done", "content_part.done", "output_item.done"),
            )
        ],
        "completed",
    ]
    final = events[-1]["response"]
    assert final["output"][0]["content"] == [{"type": "reasoning_text", "text": "Hmm"}]
    assert text_of(final) == "Hello 世界"
    assert without_ids(final["output"]) == without_ids(respond(gateway)["output"])
    assert gateway.get(f"/v1/responses/{final['id']}").json() == final


def test_stream_helper_and_parse_give_structured_output(gateway, client):
    class City(pydantic.BaseModel):
        name: str

    gateway.engine.reply = '{"name": "Oslo"}'
    with client.responses.stream(model="chat", input="A city", text_format=City) as stream:
        assert stream.get_final_response().output_parsed == City(name="Oslo")
    assert client.responses.parse(model="chat", input="A city", text_format=City).output_parsed.name == "Oslo"
    assert "name" in json.dumps(gateway.engine.requests[0].body | {"messages": []})
    form = {"type": "json_schema", "name": "city", "schema": City.model_json_schema()}
    assert respond(gateway, text={"format": form})["text"]["format"]["schema"] == form["schema"]
    assert respond(gateway, text={"format": {"type": "json_object"}})["status"] == "completed"


def test_token_limit_makes_it_incomplete(gateway):
    whole = respond(gateway, max_output_tokens=2)
    last = list(events_of(send(gateway, max_output_tokens=2, stream=True)))[-1]
    assert last["type"] == "response.incomplete"
    for response in (whole, last["response"]):
        assert response["status"] == response["output"][0]["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert text_of(response) == "Hello from"


def test_function_calls_go_round_with_the_stream_helper(gateway, client):
    gateway.engine.reply = calling(("add", {"a": 1}), ("add", {"a": 2}))
    with client.responses.stream(model="chat", input="Add", tools=[ADD]) as stream:
        first = stream.get_final_response()
    assert [(call.name, json.loads(call.arguments)) for call in first.output] == [
        ("add", {"a": 1}),
        ("add", {"a": 2}),
    ]
    gateway.engine.reply = '{"final_answer": "Three"}'
    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"sum {index}"}
        for index, call in enumerate(first.output)
    ]
    chained = respond(gateway, outputs, tools=[ADD], previous_response_id=first.id)
    history = [{"role": "user", "content": "Add"}, *[call.model_dump() for call in first.output], *outputs]
    assert text_of(chained) == text_of(respond(gateway, history, tools=[ADD], store=False)) == "Three"
    assert gateway.engine.requests[1].prompt == gateway.engine.requests[2].prompt
    assert "sum 1" in gateway.engine.requests[1].prompt


def test_coding_agents_request_with_custom_and_namespaced_tools(gateway):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "mcp__sums__", "description": "Sums", "tools": [ADD]},
    ]
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be careful."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix it"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "first try"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "It did not apply"},
    ]
    gateway.engine.reply = calling(("apply_patch", {"input": "a\n+b"}), ("mcp__sums__add", {"a": 1}))
    options = {
        "reasoning": {"effort": None, "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "client_metadata": {"originator": "codex"},
    }
    events = list(events_of(send(gateway, items, tools=tools, store=False, stream=True, **options)))
    patch, add = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", "a\n+b")
    assert (add["type"], add["namespace"], add["name"]) == ("function_call", "mcp__sums__", "add")
    prompt = gateway.engine.requests[0].prompt
    assert all(text in prompt for text in ("Begin Patch", "first try", "It did not apply"))


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "add"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "add"}]},
    ],
)
def test_tool_choice_is_enforced_and_repeated(gateway, choice):
    gateway.engine.reply = calling(("add", {"a": 1}))
    assert respond(gateway, tools=[ADD], tool_choice=choice)["tool_choice"] == choice
    gateway.engine.reply = '{"final_answer": "No"}'
    refused(send(gateway, tools=[ADD], tool_choice=choice), 502)


def test_logprobs_come_when_included(gateway):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 1, "stream": True}
    logprobs = list(events_of(send(gateway, **options)))[-1]["response"]["output"][0]["content"][0][
        "logprobs"
    ]
    assert "".join(each["token"] for each in logprobs) == HELLO
    assert all(len(each["top_logprobs"]) == 1 for each in logprobs)


def test_long_input_is_trimmed_unless_truncation_is_disabled(gateway):
    items = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 8 + ["user"]]
    assert int(send(gateway, items, truncation="auto").headers["x-trimmed-messages"]) > 0
    assert refused(send(gateway, items, truncation="disabled"), 400)["code"] == "context_length_exceeded"


def test_stream_that_fails_says_so_and_raises_in_the_sdk(gateway, client):
    gateway.engine.fault, gateway.engine.fault_after, gateway.engine.pace = "error", 3, 0.03
    *_, failed, error = events_of(send(gateway, stream=True))
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert error["type"] == "error"
    with pytest.raises(openai.APIError, match="engine"):
        list(client.responses.create(model="chat", input="Hi", stream=True))


def part(**fields):
    return {"input": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "beside 'type'"),
        ({"tools": [ADD], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [{"type": "compaction_trigger"}], "background": True}, "background", "compacted"),
        ({"input": [7]}, "input[0]", "object"),
        ({"input": [{"content": "Hi"}]}, "input[0].role", "required"),
        ({"input": None}, "input", "required"),
        (part(type="input_file", file_id="f"), "input[0].content[0]", "input_file"),
        (part(type="input_image", image_url="cat.png"), "input[0].content[0].image_url", "data:"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"metadata": {str(n): "x" for n in range(17)}}, "metadata", "16"),
        ({"background": True, "store": False}, "store", "background"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(gateway, fields, param, named):
    error = refused(send(gateway, **fields), 400)
    assert error["param"] == param
    assert named in error["message"]
    assert not gateway.engine.requests


PREFERENCES = [
    ({"tools": [ADD, {"type": "web_search"}], "tool_choice": "none"}, "tools[1]", "web_search"),
    ({"tools": [{"type": "mcp", "server_label": "x"}]}, "tools[0]", "mcp"),
    ({"context_management": [{"type": "compaction"}]}, "context_management", "trimmed"),
    ({"text": {"verbosity": "low"}}, "text.verbosity", "no such setting"),
    ({"reasoning": {"summary": "detailed"}}, "reasoning.summary", "whole"),
    ({"reasoning": {"effort": "utmost"}}, "reasoning.effort", "medium"),
    ({"service_tier": "flex"}, "service_tier", "tier"),
    ({"prompt_cache_retention": "24h"}, "prompt_cache_retention", "room"),
]


def test_preference_is_left_out_and_named_or_refused_under_strict_fields(gateway, start_gateway):
    strict = start_gateway(models={"chat": {"strict_fields": True}})
    for fields, param, named in PREFERENCES:
        reply = send(gateway, **fields)
        assert (reply.status_code, reply.headers["x-ignored-fields"]) == (200, param)
        error = refused(send(strict, **fields), 400)
        assert error["param"] == param
        assert named in error["message"]
    assert not strict.engine.requests
    neutral = {"service_tier": "auto", "reasoning": {"summary": "auto"}, "text": {"verbosity": "medium"}}
    assert text_of(respond(strict, **neutral)) == HELLO


def test_real_engine_streams_follows_on_and_keeps_to_a_schema(real_gateway):
    class Answer(pydantic.BaseModel):
        yes: bool

    options = {"model": "chat", "temperature": 0, "max_output_tokens": 24}
    with real_gateway.client(_strict_response_validation=True) as client:
        with client.responses.stream(input="Is snow white?", text_format=Answer, **options) as stream:
            first = stream.get_final_response()
        assert isinstance(first.output_parsed, Answer)
        second = client.responses.create(input="Why?", previous_response_id=first.id, **options)
        assert second.output_text
        assert second.usage.input_tokens > first.usage.total_tokens
