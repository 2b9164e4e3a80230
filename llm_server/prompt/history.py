"""Repairs what a model or its template could not take in a conversation's history."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from llm_server.generation import Image, Message, ToolCall
from llm_server.prompt.turns import joined
from llm_server.runtime.pacing import before_pass_over, yield_to_loop

T = TypeVar("T")

_MESSAGES_PER_YIELD = 2048


class _AnyObject(msgspec.Struct):
    """Decoding into this checks that JSON is a whole object, and builds none of its values."""


_check_object = msgspec.json.Decoder(_AnyObject).decode


def note(what: str, why: str = "") -> str:
    """What the model reads in place of something that it cannot be given."""
    return f"[{what} omitted: {why}]" if why else f"[{what} omitted]"


_UNSEEN = note("image", "the model cannot see it")
_UNANSWERED = (note("result", "the call returned none"),)


class _Step(msgspec.Struct, gc=False):
    """A message, and the tool results that directly follow it."""

    message: Message | None
    unanswered: OrderedDict[str, None] = msgspec.field(default_factory=OrderedDict)  # the ids of its calls
    results: list[Message] = []
    orphans: list[Message] = []  # last, so that they do not come between a call and its result

    def messages(self) -> list[Message]:
        added = [Message("tool", _UNANSWERED, tool_call_id=call_id) for call_id in self.unanswered]
        return [*filter(None, [self.message]), *self.results, *added, *self.orphans]


def ends_in_question(roles: Sequence[str]) -> bool:
    """Whether the last message is the user's newest, and so is not history.

    One that follows a tool's result is history: agents put a tool's images there, as most APIs require.
    """
    return list(roles[-1:]) == ["user"] and list(roles[-2:-1]) != ["tool"]


def without_past_images(messages: Sequence[Message]) -> Sequence[Message]:
    """A note replaces each image outside the user's newest message. Returns `messages` if there is none."""
    past = len(messages) - ends_in_question([message.role for message in messages[-2:]])
    if not any(type(part) is Image for message in messages[:past] for part in message.parts):
        return messages
    return [*map(_without_images, _yielding(messages[:past])), *messages[past:]]


def with_whole_calls(messages: Sequence[Message]) -> Sequence[Message]:
    """Each call gets a result, and arguments that are a JSON object. A result with no call becomes text.

    Templates and hosted APIs fail on anything else.
    """
    if not any(message.tool_calls or message.role == "tool" for message in messages):
        return messages
    steps = [_Step(None)]
    callers: dict[str, _Step] = {}  # by call id; the latest, since some models use the same ids in every step
    for message in _yielding(messages):
        step = steps[-1]
        if message.role != "tool":
            calls = tuple(map(_with_object_arguments, message.tool_calls))
            step = _Step(message if calls == message.tool_calls else replace(message, tool_calls=calls))
            steps.append(step)
            for call in calls:
                callers[call.id], step.unanswered[call.id] = step, None
            continue
        if not message.tool_call_id and step.unanswered:  # some clients send no ids
            message = replace(message, tool_call_id=next(iter(step.unanswered)))
        if caller := callers.get(message.tool_call_id):
            caller.unanswered.pop(message.tool_call_id, None)
            step.results.append(message)
        else:
            heading = f"[result of the tool call {message.name or message.tool_call_id}".rstrip() + "]\n"
            step.orphans.append(Message("user", joined([heading, *message.parts])))
    return [message for step in _yielding(steps) for message in step.messages()]


def count_sent(messages: Sequence[Message]) -> int:
    """How many of the messages the client sent, leaving out the results that `with_whole_calls` added."""
    return sum([message.parts is not _UNANSWERED for message in messages])


def _without_images(message: Message) -> Message:
    if all(isinstance(part, str) for part in message.parts):
        return message
    return replace(
        message, parts=joined([_UNSEEN if type(part) is Image else part for part in message.parts])
    )


def _with_object_arguments(call: ToolCall) -> ToolCall:
    before_pass_over(len(call.arguments))
    try:
        _check_object(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        kept = {"invalid_arguments": call.arguments} if call.arguments.strip() else {}
        return replace(call, arguments=msgspec.json.encode(kept).decode())
    return call


def _yielding(items: Sequence[T]) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        if not number % _MESSAGES_PER_YIELD:
            yield_to_loop()
        yield item
