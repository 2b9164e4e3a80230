"""Embeds an input that fits llama-server's context but not its physical batch (`-ub`).

The engine pools within one batch and refuses a longer input. A batch as large as the context is no general
cure: it reserves logits for every token, and all streams pause while a batch of someone's prompt is read.
"""

import math
import struct
from collections.abc import Callable, Iterator

from llm_server.errors import GatewayError
from llm_server.generation import Prompt, Usage

Embedding = tuple[bytes, Usage]

_PAST_THE_BATCH = "too large to process"


def embed_in_pieces(prompt: Prompt, embed: Callable[[Prompt], Embedding]) -> Embedding:
    """The engine's own vector if it takes the input whole; else the mean of its pieces', by their tokens."""
    pieces = list(_pieces(prompt, embed))
    if len(pieces) == 1:
        return pieces[0]
    layout = struct.Struct(f"<{len(pieces[0][0]) // 4}f")
    weighted = [[value * usage.prompt_tokens for value in layout.unpack(vector)] for vector, usage in pieces]
    total = [sum(column) for column in zip(*weighted, strict=True)]
    length = math.hypot(*total) or 1
    tokens = sum([usage.prompt_tokens for _, usage in pieces])
    return layout.pack(*[value / length for value in total]), Usage(tokens)


def _pieces(prompt: Prompt, embed: Callable[[Prompt], Embedding]) -> Iterator[Embedding]:
    """Halves what is refused. The engine does not publish its batch size, and refuses before any work."""
    try:
        yield embed(prompt)
        return
    except GatewayError as error:
        if _PAST_THE_BATCH not in error.message or len(prompt) < 2:
            raise
    middle = len(prompt) // 2
    if isinstance(prompt, str) and (space := prompt.rfind(" ", middle * 3 // 4, middle + 1)) > 0:
        middle = space
    yield from _pieces(prompt[:middle], embed)
    yield from _pieces(prompt[middle:], embed)
