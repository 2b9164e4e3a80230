import base64

import msgspec
import pytest

from llm_server.api.fields.content import ContentReader
from llm_server.api.responses.items import items_of
from llm_server.api.responses.messages import messages_of
from llm_server.generation import Image, Message, ToolCall
from tests.support.stored import respond

PIXEL = "data:image/png;base64,AAAA"


def messages(*given):
    sent, reader = [msgspec.Raw(msgspec.json.encode(item)) for item in given], ContentReader("tester")
    return messages_of(items_of(sent, "resp_1", None, reader), "", reader)


def test_reasoning_text_and_calls_of_one_turn_are_one_message():
    assert messages(
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x":1}'},
        {"type": "function_call", "call_id": "b", "name": "g"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "2"}]},
        {"role": "assistant", "content": "One."},
        {"role": "assistant", "content": "Two."},
        {"type": "reasoning", "summary": []},
    ) == (
        Message(
            "assistant", ("Looking.",), "", "Hm", (ToolCall("a", "f", '{"x":1}'), ToolCall("b", "g", "{}"))
        ),
        Message("tool", ("2",), tool_call_id="b"),
        Message.of("assistant", "One."),
        Message.of("assistant", "Two."),
    )


def test_parts_keep_their_order_and_a_developer_is_the_system():
    texts = [{"type": "input_text", "text": text} for text in ("What ", "is this?")]
    assert messages(
        {"role": "developer", "content": "Look."},
        {"role": "user", "content": [*texts, {"type": "input_image", "image_url": PIXEL}]},
    ) == (Message.of("system", "Look."), Message("user", ("What is this?", Image(PIXEL))))


def test_hosted_call_is_part_of_the_assistants_turn():
    (turn,) = messages(
        {"type": "reasoning", "summary": "Hm"},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}},
        {"role": "assistant", "content": "At noon."},
    )
    assert turn == Message("assistant", ("[web_search_call]\nquery: tides\nAt noon.",), reasoning="Hm")


def test_unknown_item_never_comes_between_a_call_and_its_output():
    calls = [{"type": "function_call", "call_id": id, "name": "f"} for id in "ab"]
    outputs = [{"type": "function_call_output", "call_id": id, "output": id} for id in "ab"]
    memo = {"type": "memo", "text": "Later"}
    made = messages(calls[0], memo, calls[1], outputs[0], memo, outputs[1], {"role": "user", "content": "?"})
    assert [each.role for each in made] == ["assistant", "tool", "tool", "user", "user", "user"]
    assert len(made[0].tool_calls) == 2


def user(*parts):
    return {"role": "user", "content": list(parts)}


FILE = {"type": "input_file", "filename": "a.txt", "file_data": base64.b64encode(b"kelp").decode()}


@pytest.mark.parametrize(
    ("item", "read"),
    [
        ({"type": "computer_call"}, "[computer_call omitted]"),
        ({"type": "mcp_call", "name": "look", "arguments": {"q": 1}, "output": "kelp"}, "kelp"),
        ({"type": "file_search_call", "results": [{"text": "kelp", "score": 0.5}]}, "kelp"),
        ({"type": "image_generation_call", "result": "A" * 9000, "revised_prompt": "kelp"}, "kelp"),
        ({"type": "agent_message", "id": 5, "role": "peer", "content": {"text": "kelp"}}, "kelp"),
        ({"type": "tool_search_call", "execution": "server", "arguments": {"query": "kelp"}}, "kelp"),
        ({"type": "tool_search_output", "call_id": None, "tools": [{"type": "mcp", "name": "kelp"}]}, "kelp"),
        ({"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"q": "kelp'}, "kelp"),
        ({"type": "function_call", "call_id": "a", "name": "f", "arguments": {"q": "kelp"}}, "kelp"),
        ({"type": "function_call", "arguments": "kelp"}, "kelp"),
        ({"type": "function_call_output", "call_id": "c9", "output": "kelp"}, "kelp"),
        ({"type": "function_call_output", "call_id": "c9", "output": {"found": "kelp"}}, "kelp"),
        ({"type": "function_call_output", "call_id": "c9", "output": [FILE]}, "kelp"),
        ({"type": "apply_patch_call_output", "call_id": "c9", "status": "failed"}, "failed"),
        ({"type": "compaction", "encrypted_content": "gAAAA"}, "another server compacted"),
        ({"type": "compaction", "encrypted_content": "llm-server.v1.é"}, "another server compacted"),
        (user(FILE), "kelp"),
        (user({"type": "input_file", "file_id": "file-1"}), "[file omitted"),
        (user({"type": "input_image", "image_url": "cat.png"}), "cat.png was not fetched"),
        (user({"type": "input_image", "image_url": PIXEL}), "[image omitted"),
        (user({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "[audio omitted]"),
        (user({"type": "sticker", "caption": "kelp"}), "kelp"),
        ({"role": "assistant", "content": [{"type": "output_image"}]}, "[output_image omitted]"),
    ],
)
def test_any_history_reaches_the_model_now_and_in_the_next_turn(gateway, item, read):
    first = respond(gateway, [user("Look"), item, {"role": "assistant", "content": "Seen"}, user("And?")])
    respond(gateway, previous_response_id=first["id"])
    assert [read in seen.prompt for seen in gateway.engine.requests] == [True, True]
