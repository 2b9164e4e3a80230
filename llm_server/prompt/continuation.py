"""The call that makes an engine go on with a reply from where it stopped."""

import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from msgspec import structs

from llm_server.constraints.envelope import ANSWER, answer_kind
from llm_server.generation import Call, Constraint, Event, Message, Reasoning, Text

# A grammar starts again at its root, so a constrained reply cannot go on. The exception is the text of an
# answer in the tool envelope: all that is left of that is the rest of a JSON string and a brace.
_INSIDE_ANSWER = re.compile(rf'\s*\{{\s*"{ANSWER}"\s*:\s*"(?:[^"\\]++|\\[^u]|\\u\w{{4}})*+')
_REST_OF_ANSWER = Constraint(
    "grammar", r'root ::= ([^"\\\u0000-\u001f] | [\\] (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* ["] "}"'
)


def may_continue(call: Call) -> bool:
    """Whether a reply to this call can ever be continued. `continuation` says whether one can just now."""
    if call.echo or (call.toolset and call.toolset.choice == "required"):  # an echo would come twice
        return False
    return isinstance(call.prompt, str) and (not call.constraint or answer_kind(call.constraint) == "text")


def continuation(call: Call, raw: Sequence[Event]) -> Call | None:
    """`raw` is what the engine has sent for `call`. The token limits are left as they were."""
    if not may_continue(call) or not all(type(event) in (Text, Reasoning) for event in raw):
        return None
    reasoning, text = _written(raw, Reasoning), _written(raw, Text)
    if call.constraint:
        if not _INSIDE_ANSWER.fullmatch(text):
            return None
        call = structs.replace(call, constraint=_REST_OF_ANSWER)
    if not call.messages:
        return structs.replace(call, prompt=f"{call.prompt}{text}")
    # Many templates trim a message, so white space at the end is left for the engine to write again.
    reasoning, text = (reasoning, text.rstrip()) if text else (reasoning.rstrip(), "")
    *earlier, last = call.messages
    if last.role == "assistant" and not last.tool_calls:  # the client began the reply itself
        reply = structs.replace(
            Message.of("assistant", last.text + text), reasoning=last.reasoning + reasoning
        )
        return structs.replace(call, messages=(*earlier, reply))
    if not (reasoning or text):
        return None
    reply = structs.replace(Message.of("assistant", text), reasoning=reasoning)
    return structs.replace(call, messages=(*call.messages, reply), resumes=True)


def events_kept(call: Call, raw: Sequence[Event]) -> int:
    """How many of the events a continuation begins with. In a chat, white space at the end is left out."""
    count = len(raw)
    while (
        call.messages
        and count
        and isinstance(last := raw[count - 1], Text | Reasoning)
        and last.text.isspace()
    ):
        count -= 1
    return count


def without_repeated_space(events: Iterator[Event], call: Call, raw: Sequence[Event]) -> Iterator[Event]:
    """A continuation's events, less the white space that `raw` ended with and the engine writes again."""
    kind = Text if _written(raw, Text) else Reasoning
    written = _written(raw, kind)
    space = written[len(written.rstrip()) :] if call.messages else ""
    for event in events:
        if space and isinstance(event, Text | Reasoning) and type(event) is kind:
            repeated = len(commonprefix([space, event.text]))  # noqa: RUF071
            rest = event.text[repeated:]
            space = "" if rest else space[repeated:]
            if not rest:
                continue
            event = structs.replace(event, text=rest)
        yield event


def _written(raw: Sequence[Event], kind: type[Text] | type[Reasoning]) -> str:
    return "".join([event.text for event in raw if isinstance(event, kind)])
