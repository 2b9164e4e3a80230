import json

import pytest

from llm_server.api.responses.tools import DeclaredTools, toolset
from tests.support.scripted import Reply
from tests.support.stored import events_of, refused, respond, response_when, send, text_of

ASK = {"role": "user", "content": "Go on"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Looks tools up."}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": {"type": "object"}} | fields


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def declaring(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def calling(name, arguments):
    return json.dumps({"tool_calls": [{"name": name, "arguments": arguments}]})


def offered(tools, *items):
    declared = DeclaredTools(tools)
    list(declared.noting(items))
    return toolset(declared.offered, "auto", True).tools, [each.param for each in declared.ignored]


def test_a_function_is_strict_only_if_it_says_so():
    tools, _ = offered([{"name": "a", "strict": True}, {"name": "b"}, {"type": "custom", "name": "c"}])
    assert [tool.strict for tool in tools] == [True, False, False]


def test_tools_that_only_a_server_could_run_are_left_out_whatever_their_fields():
    tools, ignored = offered(
        [
            {"type": "web_search", "external_web_access": False},
            {"type": "tool_search"},
            {"type": "shell", "environment": {"type": "container_auto"}},
            {"type": "next_years_tool", "name": 7, "format": [], "tools": "all"},
            namespace("box", {"type": "file_search"}, function("open")),
        ]
    )
    assert [tool.name for tool in tools] == ["box__open"]
    assert ignored == ["tools[0]", "tools[1]", "tools[2]", "tools[3]", "tools[4].tools[0]"]


def test_items_add_tools_once_and_a_broken_one_is_left_out():
    found = {"type": "tool_search_output", "tools": [namespace("box", function("open", description="new"))]}
    tools, ignored = offered(
        [function("run", description="own")],
        declaring(function("run"), namespace("box", function("open"), function("shut"))),
        declaring(function("<broken>"), {"type": "function"}, None, {"type": "web_search"}),
        found,
    )
    assert [(tool.name, tool.description) for tool in tools] == [
        ("run", "own"),
        ("box__shut", ""),
        ("box__open", "new"),
    ]
    assert ignored == ["input.tools"] * 4


def test_hosted_tool_is_named_in_the_header_and_the_function_beside_it_works(gateway):
    gateway.engine.reply = calling("run", {})
    tools = [function("run"), {"type": "web_search"}]
    choice = {"type": "allowed_tools", "tools": [{"type": "web_search"}, {"type": "function", "name": "run"}]}
    reply = send(gateway, tools=tools, tool_choice=choice)
    assert reply.headers["x-ignored-fields"] == "tools[1]"
    assert [item["name"] for item in reply.json()["output"]] == ["run"]
    assert refused(send(gateway, tools=tools[1:], tool_choice="required"), 400)["param"] == "tool_choice"


def test_tool_that_an_item_declares_is_called_in_its_namespace_in_later_turns_too(gateway):
    gateway.engine.reply = calling("box__open", {})
    first = respond(gateway, [declaring(namespace("box", function("open"))), ASK])
    later = respond(gateway, previous_response_id=first["id"], background=True)
    for response in (first, response_when(gateway, later["id"], "completed", "failed")):
        assert [(item["namespace"], item["name"]) for item in response["output"]] == [("box", "open")]


def test_tool_search_goes_round_and_what_it_finds_can_be_called(gateway):
    gateway.engine.reply = calling("tool_search", {"query": "diary"})
    (call,) = respond(gateway, tools=[SEARCH])["output"]
    assert (call["type"], call["execution"]) == ("tool_search_call", "client")
    assert call["arguments"] == {"query": "diary"}
    assert "Looks tools up." in gateway.engine.requests[0].prompt
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [function("read_diary")]}
    gateway.engine.reply = calling("read_diary", {})
    assert respond(gateway, [ASK, call, found], tools=[SEARCH])["output"][0]["name"] == "read_diary"
    assert "Tools found: read_diary." in gateway.engine.requests[1].prompt


@pytest.mark.parametrize(
    ("kind", "arguments", "field", "output"),
    [
        ("local_shell", {"command": ["ls", "-l"]}, "action", "two files"),
        ("shell", {"commands": ["ls -l"]}, "action", [{"stdout": "two files", "stderr": ""}]),
        ("apply_patch", {"type": "create_file", "path": "a", "diff": "+b"}, "operation", "two files"),
        ("apply_patch", {"type": "delete_file", "path": "a"}, "operation", "two files"),
    ],
)
def test_built_in_tool_is_called_by_an_item_of_its_own_type(gateway, kind, arguments, field, output):
    tools = [{"type": kind}]
    gateway.engine.reply = calling(kind, arguments)
    response = list(events_of(send(gateway, tools=tools, stream=True)))[-1]["response"]
    (call,) = response["output"]
    assert (call["type"], call["status"]) == (f"{kind}_call", "completed")
    assert arguments.items() <= call[field].items()
    gateway.engine.reply = '{"final_answer": "Done"}'
    id = {"id" if kind == "local_shell" else "call_id": call["call_id"]}
    result = {"type": f"{kind}_call_output", "output": output} | id
    assert text_of(respond(gateway, [result], tools=tools, previous_response_id=response["id"])) == "Done"
    assert "two files" in gateway.engine.requests[-1].prompt
    assert "omitted" not in gateway.engine.requests[-1].prompt


def test_built_in_call_can_be_forced_and_is_empty_if_cut_off(start_gateway):
    gateway = start_gateway({"has_tools": True})
    gateway.engine.reply = Reply(tool_calls=[("shell", json.dumps({"commands": ["rm -r build/old " * 9]}))])
    options = {"tools": [{"type": "shell"}], "tool_choice": {"type": "shell"}}
    assert respond(gateway, **options)["output"][0]["action"]["commands"] == ["rm -r build/old " * 9]
    (call,) = respond(gateway, max_output_tokens=20, **options)["output"]
    assert (call["status"], call["action"]["commands"]) == ("incomplete", [])
