import msgspec

from llm_server.api.responses.items import GivenItem, items_of, messages_of
from llm_server.generation import Image, Message, ToolCall

PIXEL = "data:image/png;base64,AAAA"


def messages(*given):
    return messages_of(items_of(msgspec.convert(given, list[GivenItem]), "resp_1", None), "")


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
