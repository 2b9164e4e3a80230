"""Reads one choice of an engine's reply: where it starts, where it ends, and which of it is tool calls."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

from llm_server.errors import GatewayError
from llm_server.generation import Call, Done, Event, Finish, ToolCallPart, Usage, Work
from llm_server.prompt.checking import checked
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.instruct import MARKERS, is_begun
from llm_server.prompt.stopping import until_stop, without_opening_marker, without_trailing_space
from llm_server.prompt.tools_reader import read_envelope

_PATIENCE = 12  # events read past a cut in the hope of the engine's own usage


def read_reply(
    events: Iterator[Event], call: Call, work: Work, count: Callable[[Call], int] | None = None
) -> Iterator[Event]:
    """`count` is the engine's, for the usage of a reply that has to be ended before the engine ends it."""
    if call.constraint or call.toolset or work.instruct or work.stop:
        return _filtered(events, call, work, count)
    return events


def _filtered(
    source: Iterator[Event], call: Call, work: Work, count: Callable[[Call], int] | None
) -> Iterator[Event]:
    try:
        events = (
            _cut(source, call, work, count) if work.instruct or work.stop else _with_calls(source, call, work)
        )
        if (call.constraint or call.toolset) and not _is_enveloped(work):
            events = checked(events, call.constraint, call.toolset)
        yield from events
    finally:
        _close(source)


def _is_enveloped(work: Work) -> bool:
    return work.described_tools is not None and work.described_tools.choice != "none"


def _with_calls(events: Iterator[Event], call: Call, work: Work) -> Iterator[Event]:
    return read_envelope(events, call.constraint) if call.constraint and _is_enveloped(work) else events


def _cut(
    source: Iterator[Event], call: Call, work: Work, count: Callable[[Call], int] | None
) -> Iterator[Event]:
    tally = _Tally()
    events: Iterator[Event] = map(tally.note, source)
    free_text = work.instruct and not call.constraint
    if free_text and not is_begun(call.prompt):
        events = without_opening_marker(events)
    # Stop strings are looked for after the calls are taken out, so that none can cut a call's arguments.
    events = _with_calls(events, call, work)
    if stops := work.stop + (MARKERS if free_text else ()):
        events = until_stop(events, stops)
    if free_text:
        events = without_trailing_space(events)
    called = cut = False
    for event in events:
        if isinstance(event, Finish):
            cut = not tally.finished
            reason = "tool_calls" if called and event.reason == "stop" else event.reason
            event = Finish(reason, event.stop if event.stop in work.stop else "", event.choice)
        elif isinstance(event, ToolCallPart):
            called = True
        yield event
    if cut:
        with contextlib.suppress(GatewayError):  # the reply is whole, whatever befalls the rest
            for event in itertools.islice(source, _PATIENCE):
                tally.note(event)
        _close(source)
        yield Done(tally.usage or Usage(_prompt_tokens(call, count), tally.chunks))


class _Tally:
    """What the engine has sent so far."""

    def __init__(self) -> None:
        self.chunks = 0
        self.finished = False
        self.usage: Usage | None = None

    def note(self, event: Event) -> Event:
        if isinstance(event, Done):
            self.usage = event.usage
        elif isinstance(event, Finish):
            self.finished = True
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
