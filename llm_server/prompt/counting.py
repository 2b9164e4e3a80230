"""Token counts that need no engine: an upper bound from bytes, and an estimate from tiktoken."""

import logging
import math
import string
from typing import TYPE_CHECKING

import msgspec

from llm_server.generation import Call
from llm_server.runtime.pacing import yield_to_loop

if TYPE_CHECKING:
    from tiktoken import Encoding

log = logging.getLogger(__name__)

IMAGE_TOKENS = 768  # no engine counts images beforehand; models spend from 64 to a few thousand on one
AUDIO_TOKENS_PER_SECOND = 10  # what audio counts as in limits, fair order and usage
MESSAGE_TOKENS = 5  # what a template usually puts around a message or a tool call
_MAX_MESSAGE_TOKENS = 16
_MAX_TOOL_TOKENS = 400  # a template's own instructions on calling tools
_PIECE = 4096  # tiktoken is quadratic in an unbroken run of characters
_SAMPLED_PIECES = 256
_WORDS = (string.ascii_letters + " ").encode()
_ASCII = bytes(range(128))


class Tokenizer:
    """Estimates any model's tokens: with tiktoken once `load` has succeeded, and from bytes until then."""

    def __init__(self, encoding: "Encoding | None" = None) -> None:
        self._encoding = encoding

    def load(self) -> None:
        """Blocks, and may download with no time limit, so call it in a thread of its own."""
        try:
            import tiktoken

            self._encoding = tiktoken.get_encoding("cl100k_base")
        except Exception as error:
            log.info("tiktoken did not load (%s), so cuts are planned from bytes", type(error).__name__)

    def count(self, text: str) -> int:
        """Past a million characters, extrapolates from evenly spaced samples, so that no text takes long."""
        if len(text) <= _PIECE:
            return self._count_piece(text)
        tokens = sampled = 0
        for start in range(0, len(text), max(_PIECE, len(text) // _SAMPLED_PIECES)):
            piece = text[start : start + _PIECE]
            tokens += self._count_piece(piece)
            sampled += len(piece)
            if self._encoding and sampled % (8 * _PIECE) == 0:
                yield_to_loop()
        return tokens * len(text) // sampled

    def estimate_call(self, call: Call) -> int:
        if isinstance(call.prompt, tuple):
            return len(call.prompt)
        texts, frames, images = contents(call)
        return self.count("\n".join(texts)) + frames * MESSAGE_TOKENS + images * IMAGE_TOKENS

    def _count_piece(self, text: str) -> int:
        if self._encoding is not None:
            return len(self._encoding.encode_ordinary(text))
        data = text.encode()
        others = data.translate(None, _WORDS)
        wide = len(others.translate(None, _ASCII))
        # Four or five letters make a token, a digit or a symbol most of one, a Chinese character about one.
        return (22 * (len(data) - len(others)) + 70 * (len(others) - wide) + 40 * wide + 99) // 100


def contents(call: Call) -> tuple[list[str], int, int]:
    """A call's texts, its frames (the markup around a message or tool call), and its count of images."""
    if call.infill:
        return [*call.infill.texts, str(call.prompt)], 1 + len(call.infill.files), 0
    if not call.messages:
        return [call.prompt] if isinstance(call.prompt, str) else [], 0, 0
    texts: list[str] = []
    frames, images = len(call.messages), 0
    for message in call.messages:
        for part in message.parts:
            if isinstance(part, str):
                texts.append(part)
            else:
                images += 1
        if message.name or message.reasoning or message.tool_call_id:
            texts += filter(None, (message.name, message.reasoning, message.tool_call_id))
        for tool_call in message.tool_calls:
            texts += (tool_call.id, tool_call.name, tool_call.arguments)
            frames += 3
    if call.toolset:
        texts.append(msgspec.json.encode(call.toolset.tools).decode())
        frames += 4 * len(call.toolset.tools)
    if call.template_kwargs:  # the template may write any of them
        texts.append(msgspec.json.encode(call.template_kwargs).decode())
    return texts, frames, images


def audio_tokens(seconds: float) -> int:
    return AUDIO_TOKENS_PER_SECOND * max(1, math.ceil(seconds))


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def bounds(call: Call, template_tokens: int = 0) -> tuple[int, int]:
    """A rough token count and an upper bound, which holds because no token is shorter than a byte."""
    if isinstance(call.prompt, tuple):
        return len(call.prompt), len(call.prompt)
    if not (call.messages or call.infill):
        size = byte_length(call.prompt)
        return size // 4 + 1, size + 3  # begin and end of text, and a leading space
    texts, frames, images = contents(call)
    size = sum(map(byte_length, texts))
    added = template_tokens + images * IMAGE_TOKENS
    most = size + added + (frames + 1) * _MAX_MESSAGE_TOKENS + (_MAX_TOOL_TOKENS if call.toolset else 0)
    return size // 4 + added + frames * MESSAGE_TOKENS, most
