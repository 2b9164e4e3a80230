"""Breaks the role markers and control tokens in users' text with an invisible character."""

import itertools
import re
from collections.abc import Iterable, Sequence

import msgspec

from llm_server.generation import Message, Tool, ToolCall, Toolset
from llm_server.pacing import give_way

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
# Like every branch of the pattern, these match the first character alone, so that overlaps are all found.
_FAMILIES = (
    r'<(?=[|｜][\w▁/\\"-]{1,60}+[|｜]?>|\w{1,60}+\|>)',  # <|im_end|>, <|turn>, <turn|>, and with wide bars
    r"#(?=## {0,4}(?i:INSTRUCTION|SYSTEM|USER|ASSISTANT|RESPONSE) {0,4}:)",
)
_LONGEST = 64  # breaking a token's start breaks the token, so the rest need not be searched for
_STRETCH = 2**16  # characters searched between two chances for other greenlets to run
_BATCH = 2048  # and messages
_JSON_PIECE = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"]+', re.DOTALL)


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        tokens = {token.strip()[:_LONGEST] for token in control_tokens} - {""} | _WELL_KNOWN
        # A token of one character has no inside, so it is replaced.
        self._singles = {ord(token): "\ufffd" for token in tokens if len(token) == 1}
        tokens = {token for token in tokens if len(token) > 1}
        spelled_in_json = {msgspec.json.encode(token).decode()[1:-1] for token in tokens}
        self._pattern = _pattern(tokens | spelled_in_json)

    def text(self, text: str, *, reply: bool = False) -> str:
        if self._singles:
            text = text.translate(self._singles)
        if len(text) <= _STRETCH and not self._pattern.search(text):
            return text
        cuts = [0]
        for start in range(0, len(text), _STRETCH):
            if start:
                give_way()
            for match in self._pattern.finditer(text, start, start + _STRETCH + 8 * _LONGEST):
                at = match.start()
                if at < start + _STRETCH and not (reply and text.startswith(_ASSISTANTS_OWN, at)):
                    cuts.append(at + 1)
        return BREAK.join([text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])])

    def json(self, source: str) -> str:
        """Engines decode JSON before a template writes it, so `\\u003cs>` is as good as `<s>`."""
        if "\\u" not in source and "\\/" not in source and self.text(source) == source:
            return source
        return _JSON_PIECE.sub(self._json_piece, source)

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        escaped = list(map(self.message, messages[:_BATCH]))
        for start in range(_BATCH, len(messages), _BATCH):
            give_way()
            escaped += map(self.message, messages[start : start + _BATCH])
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
        parts = [self.text(part, reply=reply) if isinstance(part, str) else part for part in message.parts]
        if len(parts) > 1:
            # A template may put the images elsewhere, and the texts on either side of one then meet.
            texts = [index for index, part in enumerate(parts) if isinstance(part, str)]
            joined = "".join([str(parts[index]) for index in texts])
            if self.text(joined, reply=reply) != joined:
                for index in texts[:-1]:
                    parts[index] = f"{parts[index]}{BREAK}"
        return msgspec.structs.replace(message, parts=tuple(parts))

    def toolset(self, toolset: Toolset) -> Toolset:
        source = msgspec.json.encode(toolset.tools).decode()
        escaped = self.json(source)
        if escaped == source:
            return toolset
        tools = msgspec.json.decode(escaped, type=tuple[Tool, ...])
        return msgspec.structs.replace(toolset, tools=tools, named=self.text(toolset.named))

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


def _pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    branches = [f"{re.escape(first)}(?={_tree(rests)})" for first, rests in _by_first(sorted(tokens))]
    return re.compile("|".join([*_FAMILIES, *branches]))


def _tree(words: Sequence[str]) -> str:
    """A regex for the start of any of these sorted words, whose cost does not grow with their number."""
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    branches = [re.escape(first) + _tree(rests) for first, rests in _by_first(words)]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _by_first(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    groups = itertools.groupby(words, key=lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]
