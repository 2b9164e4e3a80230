"""Streams tool calls or an answer out of the envelope (see constraints/envelope.py), then verifies it."""

import json
import re
from collections.abc import Iterator

from llm_server.constraints import verify
from llm_server.constraints.envelope import ANSWER, CALLS, answer_kind
from llm_server.errors import GatewayError
from llm_server.generation import (
    CUT_SHORT,
    Constraint,
    Event,
    Finish,
    Logprob,
    Text,
    ToolCallPart,
    compact,
    new_id,
)

# Whole characters only: an escape, or a surrogate pair, that is still arriving waits for the next piece.
_IN_STRING = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]\w\w(?:\\u\w{4}|(?=[^\\]|\\[^u]))|\\u(?![dD][89abAB])\w{4})++|"'
)
_BETWEEN = re.compile(r'["{}\[\],:]|\s++|[^"{}\[\],:\s]++')
_ANSWER, _NAME, _ARGUMENTS = [ANSWER], [CALLS, None, "name"], [CALLS, None, "arguments"]


def read_envelope(events: Iterator[Event], constraint: Constraint) -> Iterator[Event]:
    """`constraint` is the one that `tool_constraint` made for the call."""
    reader = _Reader(json_answer=answer_kind(constraint) == "json")
    pieces: list[str] = []
    for event in events:
        if isinstance(event, Text):
            pieces.append(event.text)
            yield from reader.feed(event)
        elif isinstance(event, Finish) and event.reason not in CUT_SHORT:
            verify(constraint, "".join(pieces))
            yield Finish("tool_calls", choice=event.choice) if reader.calls else event
        else:
            yield event


class _Reader:
    def __init__(self, *, json_answer: bool) -> None:
        self.calls = 0
        self._json_answer = json_answer
        self._unread = ""
        self._path: list[str | None] = []  # the key in each open object ("" before it); None in an array
        self._wants_key = False
        self._in_string = False
        self._string: list[str] = []
        self._named = False
        self._early: list[str] = []  # arguments that came before their tool's name
        self._logprobs: tuple[Logprob, ...] = ()

    def feed(self, piece: Text) -> list[Event]:
        text, at = self._unread + piece.text, 0
        self._logprobs = piece.logprobs
        events: list[Event] = []
        while token := (_IN_STRING if self._in_string else _BETWEEN).match(text, at):
            at = token.end()
            events += self._inside(token[0]) if self._in_string else self._between(token[0])
        self._unread = text[at:]
        if len(self._unread) > 12:
            raise _broken()
        return compact(events) if len(events) > 1 else events

    def _inside(self, token: str) -> list[Event]:
        self._in_string = token != '"'
        if self._path == _ANSWER and not self._wants_key and not self._json_answer:
            return [self._text(_decoded(token))] if self._in_string else []
        events = self._copy(token, len(self._path) - self._wants_key)
        if not self._wants_key and self._path != _NAME:
            return events
        if self._in_string:
            self._string.append(token)
            return events
        string = _decoded("".join(self._string))
        self._string = []
        if self._wants_key:
            self._path[-1] = string
            return events
        if self._named:
            raise _broken()
        self._named = True
        self.calls += 1
        return [ToolCallPart(self.calls - 1, "".join(self._early), new_id("call_"), string)]

    def _between(self, token: str) -> list[Event]:
        if not self._path:
            if token != "{" and not token.isspace():
                raise _broken()
        elif token in ("}", "]"):
            events = self._copy(token, len(self._path) - 1)
            self._path.pop()
            self._wants_key = False
            return events
        # Punctuation and space belong to the container, and all else to the value at the path.
        outer = token in (",", ":") or token.isspace() or self._wants_key
        events = self._copy(token, len(self._path) - outer)
        if token == '"':
            self._in_string = True
        elif token in ("{", "["):
            if self._path == _NAME[:2]:
                self._named, self._early = False, []
            self._path.append("" if token == "{" else None)
            self._wants_key = token == "{"
        elif token in (",", ":"):
            self._wants_key = token == "," and self._path[-1] is not None
        return events

    def _copy(self, token: str, depth: int) -> list[Event]:
        """Passes on a token that lies in a call's arguments or in a JSON answer."""
        if depth >= 1 and self._json_answer and self._path[0] == ANSWER:
            return [self._text(token)]
        if depth >= 3 and self._path[:3] == _ARGUMENTS:
            if self._named:
                return [ToolCallPart(self.calls - 1, token)]
            self._early.append(token)
        return []

    def _text(self, text: str) -> Text:
        logprobs, self._logprobs = self._logprobs, ()
        return Text(text, logprobs=logprobs)


def _decoded(written: str) -> str:
    if "\\" not in written:
        return written
    try:
        text: str = json.loads(f'"{written}"')
        text.encode()
    except ValueError:
        raise _broken() from None
    return text


def _broken() -> GatewayError:
    return GatewayError(502, "constraint_violated", "The model's reply is neither a tool call nor an answer.")
