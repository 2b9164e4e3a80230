"""Finds the strings that llama-server reads as control tokens. It has no route that lists them."""

import re
from collections.abc import Callable, Iterable

Tokenize = Callable[[str, bool], list[int]]  # the text, and whether control tokens are parsed
Detokenize = Callable[[list[int]], str]

_BATCH = 32768
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Converters sometimes mark these as user-defined, which the engine parses whatever it is told.
_TURN_MARKER = re.compile(r"<[|｜]\S+[|｜]>|<(start|end)_of_\w+>")


def control_tokens(size: int, tokenize: Tokenize, detokenize: Detokenize) -> tuple[str, ...]:
    """Detokenize the vocabulary, then tokenize it with and without `parse_special`, and compare."""
    newline = tokenize("\n", False)[-1:]

    def token_texts(ids: Iterable[int]) -> list[str]:
        return detokenize([each for token in ids for each in (token, *newline)]).split("\n")

    found: set[str] = set()
    for start in range(0, size, _BATCH):
        pieces = token_texts(range(start, min(start + _BATCH, size)))
        candidates = [piece for piece in pieces if len(piece) > 1 and not piece.strip().isalnum()]
        found.update(filter(_TURN_MARKER.fullmatch, candidates))
        text = "\n".join(candidates)
        if differing := set(tokenize(text, True)) - set(tokenize(text, False)):
            for piece in filter(None, map(str.strip, token_texts(differing))):
                if _BRACKETED.fullmatch(piece) or tokenize(piece, True) != tokenize(piece, False):
                    found.add(piece)
    return tuple(sorted(found))
