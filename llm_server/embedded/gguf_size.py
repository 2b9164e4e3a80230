"""The sizes in a GGUF file's header: those of its model, and whether the file was cut short.

gguf.GGUFReader builds an array for each token of the vocabulary, which takes seconds. This skips them.
"""

import math
import mmap
import os
import statistics
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llm_server.errors import SetupError

_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # by GGUFValueType
_UINT32, _INT32, _STRING, _ARRAY = 4, 5, 8, 9
_DEFAULT_ALIGNMENT = 32
_MOST_LAYERS = 1024
_VERSIONS = (2, 3)


def require_whole(path: str) -> None:
    with _header(path) as header:
        size, needed = os.path.getsize(path), header.file_size()
    if size < needed:
        raise SetupError(f"{path} is incomplete: it has {size:,} of {needed:,} bytes. Copy it again.")


def read_numbers(path: str) -> dict[str, float]:
    """By their keys without the first word. An array by layer gives its mean, and another its length."""
    with _header(path) as header:
        return header.numbers


@contextmanager
def _header(path: str) -> Iterator["_Header"]:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _Header(data)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None
    except (struct.error, ValueError, KeyError, OverflowError, RecursionError):
        raise SetupError(f"{path} has a GGUF header that is cut short or damaged. Copy it again.") from None


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 0
        self.numbers: dict[str, float] = {}
        magic, version, self._tensors, keys = self._read("4sIQQ")
        if magic != b"GGUF" or version not in _VERSIONS:
            raise ValueError
        for _ in range(keys):
            key = self._string().decode(errors="replace").partition(".")[2]
            if (number := self._number()) is not None:
                self.numbers[key] = number

    def file_size(self) -> int:
        """Where the last tensor ends. A tensor of a type that is newer than the library counts as empty."""
        from gguf import GGML_QUANT_SIZES  # it brings numpy, which `serve` does without

        tensors, alignment = self._tensors, int(self.numbers.get("alignment") or _DEFAULT_ALIGNMENT)
        end = 0
        for _ in range(tensors):
            self._string()
            (rank,) = self._read("I")
            *shape, kind, offset = self._read(f"{min(rank, 8)}QIQ")
            block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
            end = max(end, offset + math.prod(shape) // block * block_bytes)
        padding = -self._at % alignment if tensors else 0
        return int(self._at + padding + end)

    def _number(self) -> float | None:
        (kind,), count = self._read("I"), None
        if kind == _ARRAY:
            kind, count = self._read("IQ")
        if kind in (_UINT32, _INT32) and (count is None or 0 < count <= _MOST_LAYERS):
            return statistics.fmean(self._read(f"{count or 1}{'I' if kind == _UINT32 else 'i'}"))
        self._skip(kind, 1 if count is None else count)
        return count

    def _skip(self, kind: int, count: int) -> None:
        if kind == _STRING:
            for _ in range(count):
                (length,) = self._read("Q")
                self._at += length
        elif kind == _ARRAY:
            for _ in range(count):
                self._skip(*self._read("IQ"))
        else:
            self._at += _SCALAR_BYTES[kind] * count

    def _string(self) -> bytes:
        (length,) = self._read("Q")
        start, self._at = self._at, self._at + length
        return self._data[start : start + min(length, 256)]

    def _read(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values
