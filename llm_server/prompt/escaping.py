"""Breaks the role markers and control tokens in users' text with an invisible character.

A break always follows an opener: a character with which some marker starts. Where the user's own text
has a zero-width space after an opener, it gets a break too. So the first one after an opener is always
ours, and unescaping.py can restore any text by dropping it.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence

import msgspec

from llm_server.generation import Escapes, Message, Tool, ToolCall, Toolset
from llm_server.runtime.pacing import yield_to_loop

BREAK = "\u200b"

# Templates look for these in the assistant's earlier replies, and none of them opens a turn.
_THINKING = ("<think>", "</think>", "[THINK]", "[/THINK]", "<seed:think>", "</seed:think>")
_ASSISTANTS_OWN = (*_THINKING, "<tool_call>", "</tool_call>")
_WELL_KNOWN = frozenset(_ASSISTANTS_OWN).union(
    {"<s>", "</s>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<__media__>"}
    | {"[INST]", "[/INST]", "<<SYS>>", "<</SYS>>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[gMASK]", "<sop>"}
    | {"[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"}
    | {"<tool_response>", "</tool_response>", "<seed:bos>", "<seed:eos>"}
)
# Each branch matches only a marker's first character, with a lookahead, so overlapping ones are found.
_FAMILIES = (
    r'<(?=[|｜][\w▁/\\"-]{1,60}+[|｜]?>|\w{1,60}+\|>)',  # <|im_end|>, <|turn>, <turn|>, and with wide bars
    r"#(?=## {0,4}(?i:INSTRUCTION|SYSTEM|USER|ASSISTANT|RESPONSE) {0,4}:)",
)
_FIXED_OPENERS = "<#_"  # of the families above, and of the markers that tools.py and documents.py break
_LAST_PRIVATE_USE = 0x10FFFD
_MAX_TOKEN_CHARS = 64  # breaking a token's start breaks the token, so the rest need not be searched for
_SCAN_CHARS = 2**16  # searched before other greenlets get to run
_MESSAGES_PER_YIELD = 2048  # escaped before other greenlets get to run
_JSON_PIECE = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"]+', re.DOTALL)


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        tokens = {token.strip().lstrip(BREAK)[:_MAX_TOKEN_CHARS] for token in control_tokens} - {""}
        # A one-character token cannot be split, so a private-use character stands in for it.
        singles = sorted(token for token in tokens if len(token) == 1)
        self._stand_ins = {chr(_LAST_PRIVATE_USE - number): token for number, token in enumerate(singles)}
        self._singles = {ord(token): stand_in for stand_in, token in self._stand_ins.items()}
        tokens = tokens.difference(singles) | _WELL_KNOWN
        tokens |= {msgspec.json.encode(token).decode()[1:-1] for token in tokens}
        self._openers = sorted({token[0] for token in tokens}.union(_FIXED_OPENERS))
        self._markers = _pattern(tokens)
        self._pattern = _pattern(tokens | {opener + BREAK for opener in self._openers})

    def text(self, text: str, *, reply: bool = False) -> str:
        if self._singles:
            text = text.translate(self._singles)
        if len(text) <= _SCAN_CHARS and not self._pattern.search(text):
            return text
        return _broken(text, _cuts(self._pattern, text, reply))

    def own_breaks(self, text: str) -> str:
        """The first half of `text`: it protects the text's own zero-width spaces, and breaks no marker."""
        for opener in self._openers if BREAK in text else ():
            text = text.replace(opener + BREAK, opener + BREAK + BREAK)
        return text

    def markers(self, text: str) -> str:
        """The second half of `text`, for what has been through `own_breaks` and then got more breaks."""
        text = self._without_singles(text)
        return _broken(text, _cuts(self._markers, text, reply=False))

    def found_in(self, texts: Sequence[str]) -> Escapes | None:
        """The escapes that these texts of a finished prompt hold."""
        broken = [text for text in texts if BREAK in text]
        if not broken and not self._stand_ins:
            return None
        openers = [each for each in self._openers if any(each + BREAK in text for text in broken)]
        stand_ins = {new: old for new, old in self._stand_ins.items() if any(new in text for text in texts)}
        return Escapes("".join(openers), stand_ins) if openers or stand_ins else None

    def json(self, source: str) -> str:
        """Escape inside JSON strings too: engines decode them first, so `\\u003cs>` becomes `<s>`."""
        if "\\u" not in source and "\\/" not in source and self.text(source) == source:
            return source
        return _JSON_PIECE.sub(self._json_piece, source)

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        escaped = list(map(self.message, messages[:_MESSAGES_PER_YIELD]))
        for start in range(_MESSAGES_PER_YIELD, len(messages), _MESSAGES_PER_YIELD):
            yield_to_loop()
            escaped += map(self.message, messages[start : start + _MESSAGES_PER_YIELD])
        return escaped

    def message(self, message: Message) -> Message:
        if message.name or message.reasoning or message.tool_calls or message.tool_call_id:
            calls = [
                ToolCall(self.text(call.id), self.text(call.name), self.json(call.arguments))
                for call in message.tool_calls
            ]
            message = Message(
                message.role,
                message.parts,
                self.text(message.name),
                self.text(message.reasoning),
                tuple(calls),
                self.text(message.tool_call_id),
            )
        reply = message.role == "assistant"
        if len(message.parts) == 1 and isinstance(only := message.parts[0], str):
            text = self.text(only, reply=reply)
            return message if text is only else msgspec.structs.replace(message, parts=(text,))
        # A template may put the images elsewhere, and the texts on either side of one then meet.
        cuts = _cuts(self._pattern, self._without_singles(message.text), reply) if message.parts else []
        parts, start = list(message.parts), 0
        for index, part in enumerate(parts):
            if isinstance(part, str):
                own = cuts[bisect.bisect(cuts, start) : bisect.bisect(cuts, start + len(part))]
                parts[index] = _broken(self._without_singles(part), [cut - start for cut in own])
                start += len(part)
        return msgspec.structs.replace(message, parts=tuple(parts))

    def toolset(self, toolset: Toolset) -> Toolset:
        source = msgspec.json.encode(toolset.tools).decode()
        escaped = self.json(source)
        if escaped == source:
            return toolset
        tools = msgspec.json.decode(escaped, type=tuple[Tool, ...])
        return msgspec.structs.replace(toolset, tools=tools, named=self.text(toolset.named))

    def _without_singles(self, text: str) -> str:
        return text.translate(self._singles) if self._singles else text

    def _json_piece(self, match: re.Match[str]) -> str:
        piece = match[0]
        if piece[0] != '"' or "\\" not in piece:
            return self.text(piece)
        try:
            value = msgspec.json.decode(piece, type=str)
        except msgspec.DecodeError:  # models do write broken arguments, and clients send them back
            return self.text(piece)
        escaped = self.text(value)
        return self.text(piece) if escaped == value else msgspec.json.encode(escaped).decode()


def _cuts(pattern: re.Pattern[str], text: str, reply: bool) -> list[int]:
    """The places in a text that need a break."""
    cuts = []
    for start in range(0, len(text), _SCAN_CHARS):
        if start:
            yield_to_loop()
        for match in pattern.finditer(text, start, start + _SCAN_CHARS + 8 * _MAX_TOKEN_CHARS):
            at = match.start()
            if at < start + _SCAN_CHARS and not (reply and text.startswith(_ASSISTANTS_OWN, at)):
                cuts.append(at + 1)
    return cuts


def _broken(text: str, cuts: Sequence[int]) -> str:
    return BREAK.join([text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])])


def _pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    branches = [f"{re.escape(first)}(?={_trie_pattern(rests)})" for first, rests in _by_first(sorted(tokens))]
    return re.compile("|".join([*_FAMILIES, *branches]))


def _trie_pattern(words: Sequence[str]) -> str:
    """A regex for the start of any of these sorted words, whose cost does not grow with their number."""
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    branches = [re.escape(first) + _trie_pattern(rests) for first, rests in _by_first(words)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _by_first(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    groups = itertools.groupby(words, key=lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]
