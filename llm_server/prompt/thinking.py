"""Turns the `<think>` block with which an engine opens a reply into reasoning."""

import itertools
from collections.abc import Generator, Iterator

from llm_server.generation import Event, Reasoning, Text
from llm_server.prompt.stopping import TextBuffer, undecided_from

_OPEN, _CLOSE = "<think>", "</think>"


def with_reasoning(events: Iterator[Event]) -> Iterator[Event]:
    """Only the reply's opening runs through Python code: `chain` hands on the rest."""
    return itertools.chain(_opening(events), events)


def _opening(events: Iterator[Event]) -> Iterator[Event]:
    held = TextBuffer()
    for event in events:
        if not isinstance(event, Text):
            yield from held.take_all()
            yield event
            return
        held.add(event)
        start = held.text.lstrip()
        if start.startswith(_OPEN):
            held.skip(len(held.text) - len(start) + len(_OPEN))
            if (yield from _thought(held, events, event.choice)):
                yield from _answer_start(held, events)
            return
        if not _OPEN.startswith(start):
            yield from held.take_all()
            return


def _thought(held: TextBuffer, events: Iterator[Event], choice: int) -> Generator[Event, None, bool]:
    """Yields the reasoning, less the line breaks next to its tags. Returns whether the block was closed."""
    begun = False
    while True:
        if not begun:
            held.skip(len(held.text) - len(held.text.lstrip("\n")))
        close = held.text.find(_CLOSE)
        if thought := held.text[: close if close >= 0 else undecided_from(held.text, [_CLOSE])].rstrip("\n"):
            begun = True
            yield Reasoning(thought, choice)
        held.skip(close + len(_CLOSE) if close >= 0 else len(thought))
        if close >= 0:
            return True
        event = next(events, None)
        if not isinstance(event, Text):
            if rest := held.text.rstrip("\n"):
                yield Reasoning(rest, choice)
            if event is not None:
                yield event
            return False
        held.add(event)


def _answer_start(held: TextBuffer, events: Iterator[Event]) -> Iterator[Event]:
    """Drops the white space after the block, but for the indentation of a line that starts the answer."""
    while not held.text.strip():
        event = next(events, None)
        if not isinstance(event, Text):
            if event is not None:
                yield event
            return
        held.add(event)
    space = len(held.text) - len(held.text.lstrip())
    held.skip(held.text.rfind("\n", 0, space) + 1 or space)
    yield from held.take_all()
