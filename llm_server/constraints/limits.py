"""What keeps a user's pattern, schema or grammar from holding up a process or filling its memory."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

MAX_SOURCE = 1_000_000  # characters of a schema, a grammar, the choices or all tools together
MAX_PATTERN = 50_000  # characters
MAX_DEPTH = 64  # of groups or schemas inside one another
MAX_STATES = 10_000  # of one pattern, about one for each character that it counts
MAX_STEPS = 1_000_000  # of one translation or check, and more for a long input; each takes about 1 us
_STEPS_PER_TURN = 2_000

T = TypeVar("T")


class Unsupported(Exception):
    """Its text names the part of a constraint that cannot be held to, and completes "...: {text}."."""


class TooComplex(Exception):
    """A budget ran out."""


class Budget:
    """Counts steps and not seconds, so that every process comes to the same verdict under any load."""

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self.spent = 0
        self._steps = steps
        self._pause = _STEPS_PER_TURN

    def spend(self, steps: int = 1) -> None:
        self.spent += steps
        if self.spent > self._pause:
            if self.spent > self._steps:
                raise TooComplex
            self._pause = self.spent + _STEPS_PER_TURN
            time.sleep(1e-6)  # under gevent, other users' streams run now; 0 would not poll their sockets


class Recent(Generic[T]):
    """The results used last, up to a total weight. Agents repeat their tools in every request."""

    def __init__(self, weigh: Callable[[T], int], capacity: int = 4_000_000) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._weigh = weigh
        self._room = capacity

    def get(self, key: Hashable, key_size: int, make: Callable[[], T]) -> T:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
            return entry[0]
        value = make()
        if key not in self._entries:  # another greenlet may have made it meanwhile
            weight = 500 + key_size + self._weigh(value)
            self._entries[key] = (value, weight)
            self._room -= weight
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
        return value
