"""Writes large JSON a piece at a time, so that it never stalls other streams or sits whole in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from llm_server.runtime.pacing import yield_to_loop

PIECE_BYTES = 256 * 1024
_GAP = b"\0"  # stands for a LazyArray; JSON itself has this byte only escaped


class LazyArray:
    """A JSON array whose items are made as they are written: `render(index, source)` for each source."""

    def __init__(self, render: Callable[[int, Any], object], sources: Sequence[Any]) -> None:
        self._render = render
        self._sources = sources

    def __iter__(self) -> Iterator[object]:
        return map(self._render, range(len(self._sources)), self._sources)


def lazy_array(render: Callable[[int, Any], object], sources: Sequence[Any]) -> LazyArray | list[object]:
    return [render(0, sources[0])] if len(sources) == 1 else LazyArray(render, sources)


def json_pieces(value: object) -> Iterator[bytes]:
    """The JSON of a value that may hold LazyArrays. Every piece but the last has PIECE_BYTES or more."""
    return in_pieces(_parts(value))


def in_pieces(source: Iterable[bytes]) -> Iterator[bytes]:
    """Joins parts until they have PIECE_BYTES, and lets other greenlets run between two such pieces."""
    parts: list[bytes] = []
    size = 0
    for part in source:
        if size >= PIECE_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
            yield_to_loop()
        parts.append(part)
        size += len(part)
    yield b"".join(parts)


def _parts(value: object) -> Iterator[bytes]:
    arrays: list[LazyArray] = []

    def leave_gap(array: object) -> Raw:
        if not isinstance(array, LazyArray):
            raise NotImplementedError(f"a {type(array).__name__} cannot be written as JSON")
        arrays.append(array)
        return Raw(_GAP)

    text = encode(value, enc_hook=leave_gap)
    for array in arrays:
        before, _, text = text.partition(_GAP)
        yield before + b"["
        for index, item in enumerate(array):
            if index:
                yield b","
            yield from _parts(item)
        yield b"]"
    yield text
