"""Takes out of a reply what escaping put into the prompt, however the engine splits it into chunks."""

import codecs
import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from llm_server.generation import (
    Escapes,
    Event,
    Finish,
    Logprob,
    Reasoning,
    Text,
    Tool,
    ToolCallPart,
    Toolset,
)
from llm_server.prompt.escaping import BREAK

_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_JSON_PIECE = re.compile(
    rf"(?P<unfinished>(?=\\)(?:{_HIGH_SURROGATE})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z)"
    rf'|(?P<escape>{_HIGH_SURROGATE}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt])'
    r"|\\|[^\\]+"
)
_MAX_HELD_TOKENS = 16  # a character takes at most 12, as a surrogate pair in JSON


def unescaped(events: Iterator[Event], escapes: Escapes, *, json_text: bool) -> Iterator[Event]:
    """`json_text`: the reply's text is JSON, as a call's arguments always are."""
    kind = _JsonDecoder if json_text else _Decoder
    text, tokens, reasoning = kind(escapes), _Tokens(kind(escapes)), _Decoder(escapes)
    arguments: dict[int, _Decoder] = defaultdict(lambda: _JsonDecoder(escapes))
    for event in events:
        if isinstance(event, Text):
            piece, logprobs = text.feed(event.text), tokens.feed(event.logprobs)
            if piece or logprobs:
                yield Text(piece, event.choice, logprobs)
        elif isinstance(event, Reasoning):
            if piece := reasoning.feed(event.text):
                yield Reasoning(piece, event.choice)
        elif isinstance(event, ToolCallPart):
            piece = arguments[event.index].feed(event.arguments)
            if piece or event.name:
                yield replace(event, arguments=piece, name=_Decoder(escapes).feed(event.name))
        else:
            if isinstance(event, Finish):
                if text.held or tokens.held:
                    yield Text(text.held, event.choice, tuple(tokens.held))
                for index, decoder in arguments.items():
                    if decoder.held:
                        yield ToolCallPart(index, decoder.held, choice=event.choice)
            yield event


def unescaped_toolset(toolset: Toolset, escapes: Escapes) -> Toolset:
    """The tools as the client declared them, for checking the calls that the client gets."""
    source = _JsonDecoder(escapes).feed(msgspec.json.encode(toolset.tools).decode())
    tools = msgspec.json.decode(source, type=tuple[Tool, ...])
    return replace(toolset, tools=tools, named=_Decoder(escapes).feed(toolset.named))


class _Decoder:
    """Decodes one stream of text. A break is known by the character before it, so nothing has to wait."""

    held = ""  # the end of the input, if it cannot be decoded yet

    def __init__(self, escapes: Escapes) -> None:
        self._openers = escapes.openers
        self._originals = str.maketrans(escapes.stand_ins)
        self._last = BREAK  # the character before the next piece, as the engine wrote it

    def feed(self, piece: str) -> str:
        if not piece:
            return ""
        written, self._last = self._last + piece, piece[-1]
        if BREAK in piece:
            for opener in self._openers:
                written = written.replace(opener + BREAK, opener)
        return written[1:].translate(self._originals) if self._originals else written[1:]

    def ends_whole(self, piece: str) -> bool:
        """Whether `feed` would hold none of it."""
        return True


class _JsonDecoder(_Decoder):
    """JSON may spell any character with a backslash. What is not ours keeps its spelling."""

    def feed(self, piece: str) -> str:
        piece, self.held = self.held + piece, ""
        return _JSON_PIECE.sub(self._decoded, piece) if "\\" in piece else super().feed(piece)

    def ends_whole(self, piece: str) -> bool:
        return not any(match["unfinished"] for match in _JSON_PIECE.finditer(piece))

    def _decoded(self, match: re.Match[str]) -> str:
        if match["unfinished"]:
            self.held = match[0]
            return ""
        plain = json.loads(f'"{match[0]}"') if match["escape"] else match[0]
        decoded = super().feed(plain)
        if decoded == plain:
            return match[0]
        return json.dumps(decoded)[1:-1] if match["escape"] else decoded


class _Tokens:
    """Decodes the tokens of logprobs, so that they still spell the reply's text."""

    def __init__(self, decoder: _Decoder) -> None:
        self._decoder = decoder
        self.held: list[Logprob] = []  # tokens that end inside a character

    def feed(self, logprobs: Sequence[Logprob]) -> tuple[Logprob, ...]:
        ready: list[Logprob] = []
        for logprob in logprobs:
            self.held.append(logprob)
            data = b"".join([bytes(each.utf8) or each.token.encode() for each in self.held])
            written, used = codecs.utf_8_decode(data, "replace", False)
            if (used == len(data) and self._decoder.ends_whole(written)) or len(self.held) > _MAX_HELD_TOKENS:
                ready += self._release(written)
        return tuple(ready)

    def _release(self, written: str) -> list[Logprob]:
        """Tokens that change become one, with their joint probability. A break alone leaves none."""
        first, *others = self.held
        self.held = []
        first = replace(first, top=tuple(map(self._alternative, first.top)))
        waiting = self._decoder.held
        decoded = self._decoder.feed(written)
        if decoded + self._decoder.held == waiting + written:
            return [first, *others]
        joint = sum([each.logprob for each in others], first.logprob)
        return [Logprob(decoded, joint, tuple(decoded.encode()), first.top)] if decoded else []

    def _alternative(self, entry: Logprob) -> Logprob:
        decoder = copy.copy(self._decoder)
        token = decoder.feed(entry.token) + decoder.held
        return entry if token == entry.token else Logprob(token, entry.logprob, tuple(token.encode()))
