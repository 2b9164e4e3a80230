"""Repairs of a conversation's history."""

import json

import pytest
from msgspec.structs import replace

from llm_server.generation import Image, Message, ToolCall
from tests.prompt.conversations import Count, assistant, call_for, engine, prepared, step, user

PICTURE = Image("data:image/png;base64,AAAA")
UNSEEN = "[image omitted: the model cannot see it]"
NATIVE = {"engines": [engine(has_tools=True)]}


def calling(*ids, arguments="{}"):
    return Message("assistant", tool_calls=tuple(ToolCall(each, "run", arguments) for each in ids))


def result(call_id, text="Done"):
    return Message("tool", (text,), tool_call_id=call_id)


def test_past_images_are_notes_only_for_a_model_that_cannot_see():
    messages = (Message("user", ("See ", PICTURE)), assistant("No"), user("Never mind"))
    assert call_for(messages).messages[0] == user(f"See {UNSEEN}")
    sighted = [engine(), engine(has_images=True)]
    assert call_for(messages, engines=sighted).messages == messages
    assert UNSEEN in call_for(messages, engines=sighted, model={"prompt_format": "instruct"}).prompt


def test_only_the_users_newest_image_is_left_for_the_engine_to_refuse():
    asked = Message("user", (PICTURE,))
    assert call_for([asked, assistant("No"), asked]).messages[::2] == (user(UNSEEN), asked)
    shown = [user("Look"), calling("1"), replace(result("1"), parts=(PICTURE,)), asked]
    assert [message.text for message in call_for(shown, **NATIVE).messages[2:]] == [UNSEEN, UNSEEN]


def test_images_that_became_notes_take_no_room():
    messages = [Message("user", (PICTURE,)), assistant("No")] * 40 + [user("Hi")]
    assert prepared(messages, count=Count(), model={"overflow": "refuse"}).prompt_tokens < 1000


@pytest.mark.parametrize("arguments", ['{"cmd": "ls', "[1]", '"ls"', "{}{}", '{"a": "\\ud800"}', "{'a': 1}"])
def test_arguments_that_are_no_json_object_are_kept_inside_one(arguments):
    sent = call_for([user("Go"), calling("1", arguments=arguments), result("1")], **NATIVE).messages
    assert json.loads(sent[1].tool_calls[0].arguments) == {"invalid_arguments": arguments}


def test_a_sound_history_is_untouched():
    messages = (user("Go"), *step("a", calls=2), *step("b"), assistant("Done"), user("Thanks"))
    assert call_for(messages, **NATIVE).messages == messages


def test_every_call_gets_a_result_and_a_result_without_a_call_becomes_text():
    messages = [user("Go"), calling("1", "2", "3"), result("9", "Late"), result("2"), result("", "No id")]
    assert call_for(messages, **NATIVE).messages[2:] == (
        result("2"),
        result("1", "No id"),
        result("3", "[result omitted: the call returned none]"),
        user("[result of the tool call 9]\nLate"),
    )


def test_added_results_do_not_count_as_trimmed_messages():
    messages = [each for n in range(200) for each in (user(f"Go {n}"), calling(str(n)))] + [user("Stop")]
    fitted = prepared(messages, count=Count(), **NATIVE)
    kept = [message for message in fitted.work.calls[0].messages if message.role != "tool"]
    assert 0 < fitted.trimmed == len(messages) - len(kept)
