"""The older `functions` and `function_call`."""

import json

import pytest

from tests.support.scripted import Reply

SWITCH = {"name": "switch", "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}}}
ASK = [{"role": "user", "content": "Lamp off."}]


@pytest.fixture
def calling(start_gateway):
    reply = Reply(tool_calls=[("switch", '{"on":false}'), ("switch", '{"on":true}')])
    gateway = start_gateway({"has_tools": True, "reply": reply})
    with gateway.client() as client:
        yield gateway.engine, lambda **fields: client.chat.completions.create(model="chat", **fields)


def test_a_call_comes_back_in_the_form_in_which_it_was_offered(calling):
    engine, create = calling
    choice = create(messages=ASK, functions=[SWITCH], function_call="auto").choices[0]
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("switch", {"on": False})
    assert engine.requests[-1].body["parallel_tool_calls"] is False

    choices = [chunk.choices[0] for chunk in create(messages=ASK, functions=[SWITCH], stream=True)]
    pieces = [each.delta.function_call for each in choices if each.delta.function_call]
    assert [piece.name for piece in pieces if piece.name] == ["switch"]
    assert "".join(piece.arguments for piece in pieces) == call.arguments
    assert choices[-1].finish_reason == "function_call"
    assert not any(each.delta.tool_calls for each in choices)

    history = [choice.message, {"role": "function", "name": "switch", "content": "Done"}]
    create(messages=ASK + history, functions=[SWITCH], function_call={"name": "switch"})
    body = engine.requests[-1].body
    assert body["messages"][2]["tool_call_id"] == body["messages"][1]["tool_calls"][0]["id"]
    assert body["tool_choice"] == "required"

    both = create(messages=ASK, functions=[SWITCH], tools=[{"type": "function", "function": SWITCH}])
    assert both.choices[0].finish_reason == "tool_calls"
