"""Limits on the time and memory that a user's pattern, schema or grammar may take."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from llm_server.runtime.pacing import take_turn

MAX_SOURCE = 1_000_000  # characters of a schema, a grammar, the choices or all tools together
MAX_PATTERN = 50_000  # characters
MAX_DEPTH = 64  # of groups or schemas inside one another
MAX_STATES = 10_000  # of one pattern, about one for each character that it counts
MAX_STEPS = 1_000_000  # of one translation or check, and more for a long input; each takes about 1 us
_STEPS_PER_YIELD = 2_000

T = TypeVar("T")


class Unsupported(Exception):
    """A constraint cannot be enforced. The text names the part, and ends the client's error message."""


class TooComplex(Exception):
    """A Budget has no steps left."""


class Budget:
    """Limits work by steps, not seconds, so that every process gives the same verdict under any load."""

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self.spent = 0
        self._steps = steps
        self._next_yield = _STEPS_PER_YIELD

    def spend(self, steps: int = 1) -> None:
        self.spent += steps
        if self.spent > self._next_yield:
            if self.spent > self._steps:
                raise TooComplex
            self._next_yield = self.spent + _STEPS_PER_YIELD
            take_turn()


class _Refusal(NamedTuple):
    """A cached error. The exception itself would keep large objects alive through its traceback."""

    kind: type[Exception]
    args: tuple[object, ...]


class Recent(Generic[T]):
    """An LRU cache of results and errors, bounded by their total weight.

    Agents repeat their tools in every request, and clients retry what was refused.
    """

    def __init__(self, weigh: Callable[[T], int], capacity: int = 4_000_000) -> None:
        self._entries: OrderedDict[Hashable, tuple[T | _Refusal, int]] = OrderedDict()
        self._weigh = weigh
        self._room = capacity

    def get(self, key: Hashable, key_size: int, make: Callable[[], T]) -> T:
        entry = self._entries.get(key)
        if entry is None:
            entry = self._make(key, key_size, make)
        else:
            self._entries.move_to_end(key)
        if isinstance(value := entry[0], _Refusal):
            raise value.kind(*value.args)
        return value

    def _make(self, key: Hashable, key_size: int, make: Callable[[], T]) -> tuple[T | _Refusal, int]:
        entry: tuple[T | _Refusal, int]
        try:
            value = make()
            entry = (value, 500 + key_size + self._weigh(value))
        except (Unsupported, TooComplex) as error:
            entry = (_Refusal(type(error), error.args), 1000 + key_size)
        if key not in self._entries:  # another greenlet may have made it meanwhile
            self._entries[key] = entry
            self._room -= entry[1]
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
        return entry
