"""Reads one choice of an engine's reply: its start and end, and which of it is reasoning or tool calls.

Every change to a reply is made here, from the engine's events and the work alone, so a replay repeats it.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

from llm_server.errors import GatewayError
from llm_server.generation import Call, Done, Event, Finish, ToolCallPart, Usage, Work
from llm_server.prompt.checking import checked
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.instruct import MARKERS, is_begun
from llm_server.prompt.stopping import until_stop, without_opening_marker, without_trailing_space
from llm_server.prompt.thinking import with_reasoning
from llm_server.prompt.tools_reader import read_envelope
from llm_server.prompt.unescaping import unescaped, unescaped_toolset

_MAX_DRAINED_EVENTS = 12  # read past a stop string, in case the engine ends and reports exact usage


def read_reply(
    events: Iterator[Event], call: Call, work: Work, count: Callable[[Call], int] | None = None
) -> Iterator[Event]:
    """`count` is the engine's token counter, for the usage of a reply that we end before the engine does."""
    if call.constraint or call.toolset or work.instruct or work.stop or work.escapes:
        return _filtered(events, call, work, count)
    return _with_reasoning(events, call, work)


def _filtered(
    source: Iterator[Event], call: Call, work: Work, count: Callable[[Call], int] | None
) -> Iterator[Event]:
    try:
        if work.instruct or work.stop:
            events = _cut(source, call, work, count)
        else:
            events = _decoded(_with_reasoning(source, call, work), call, work)
        if (call.constraint or call.toolset) and not _is_enveloped(work):
            toolset = call.toolset
            if toolset and work.escapes:
                toolset = unescaped_toolset(toolset, work.escapes)
            events = checked(events, call.constraint, toolset)
        yield from events
    finally:
        _close(source)


def _with_reasoning(events: Iterator[Event], call: Call, work: Work) -> Iterator[Event]:
    """Comes before unescaping, so that a tag which the model only quotes is not taken for its own."""
    if call.messages:
        opens_reply = call.messages[-1].role != "assistant" or bool(call.messages[-1].tool_calls)
    else:
        opens_reply = work.instruct and not is_begun(call.prompt)
    # JSON cannot begin with the tag. Any other constraint may ask for it, so it has to stay.
    splits = call.constraint.kind == "json" if call.constraint else not work.keeps_think_tags
    return with_reasoning(events) if splits and opens_reply else events


def _is_enveloped(work: Work) -> bool:
    return work.described_tools is not None and work.described_tools.choice != "none"


def _decoded(events: Iterator[Event], call: Call, work: Work) -> Iterator[Event]:
    """The text and calls that the client gets, which is what its stop strings and constraint judge."""
    kind = call.constraint.kind if call.constraint else None
    if work.escapes and kind != "choice":  # the engine is sent the choices as the client wrote them
        events = unescaped(events, work.escapes, json_text=kind == "json")
    return read_envelope(events, call.constraint) if call.constraint and _is_enveloped(work) else events


def _cut(
    source: Iterator[Event], call: Call, work: Work, count: Callable[[Call], int] | None
) -> Iterator[Event]:
    received = _Received()
    events: Iterator[Event] = map(received.note, source)
    free_text = work.instruct and not call.constraint
    if free_text and not is_begun(call.prompt):
        events = without_opening_marker(events)
    events = _with_reasoning(events, call, work)
    markers = MARKERS if free_text else ()
    if markers and work.escapes:
        # A marker that the model only quotes is still broken here, and does not end the reply.
        events, markers = until_stop(events, markers), ()
    # Stop strings are looked for after the calls are taken out, so that none can cut a call's arguments.
    events = _decoded(events, call, work)
    if stops := work.stop + markers:
        events = until_stop(events, stops)
    if free_text:
        events = without_trailing_space(events)
    called = cut = False
    for event in events:
        if isinstance(event, Finish):
            cut = bool(event.stop) and event is not received.finish
            reason = "tool_calls" if called and event.reason == "stop" else event.reason
            event = Finish(reason, event.stop if event.stop in work.stop else "", event.choice)
        elif isinstance(event, ToolCallPart):
            called = True
        yield event
    if cut:
        with contextlib.suppress(GatewayError):  # the reply is already complete, so ignore later errors
            for event in itertools.islice(source, _MAX_DRAINED_EVENTS):
                received.note(event)
        _close(source)
        yield Done(received.usage or Usage(_prompt_tokens(call, count), received.chunks))


class _Received:
    """What the engine has sent so far."""

    def __init__(self) -> None:
        self.chunks = 0
        self.finish: Finish | None = None
        self.usage: Usage | None = None

    def note(self, event: Event) -> Event:
        if isinstance(event, Done):
            self.usage = event.usage
        elif isinstance(event, Finish):
            self.finish = event
        else:
            self.chunks += 1
        return event


def _prompt_tokens(call: Call, count: Callable[[Call], int] | None) -> int:
    try:
        return count(call) if count else Tokenizer().estimate_call(call)
    except GatewayError:
        return Tokenizer().estimate_call(call)


def _close(source: Iterator[Event]) -> None:
    """Closing a backend's generator closes its socket, which stops the engine."""
    if isinstance(source, Generator):
        source.close()
