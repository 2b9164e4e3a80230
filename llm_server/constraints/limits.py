"""What keeps a user's pattern, schema or grammar from holding up a process or filling its memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from llm_server.pacing import give_way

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

    _turns = 0  # taken by all budgets of the process

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self.spent = 0
        self._steps = steps
        self._pause = _STEPS_PER_TURN
        self._crowded = False

    def spend(self, steps: int = 1) -> None:
        self.spent += steps
        if self.spent > self._pause:
            if self.spent > self._steps:
                raise TooComplex
            self._pause = self.spent + _STEPS_PER_TURN
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        """Under gevent, other users' streams run after each turn, however many budgets want one."""
        Budget._turns += 1
        if self._crowded:
            give_way()  # to the back of the line
        seen = Budget._turns
        self._crowded = False
        give_way()
        while seen != Budget._turns:
            seen, self._crowded = Budget._turns, True
            give_way()
        Budget._turns += 1  # at both ends of a turn, since a budget's first has no start and its last no end


class _Refusal(NamedTuple):
    """Not the exception itself, whose traceback would keep all that was built before it."""

    kind: type[Exception]
    args: tuple[object, ...]


class Recent(Generic[T]):
    """The results and refusals used last, up to a total weight.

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
