"""Where a conversation may be cut, and what each cut keeps. Nothing here depends on a tokenizer."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from llm_server.generation import Message
from llm_server.prompt.counting import IMAGE_TOKENS, MESSAGE_TOKENS, byte_length
from llm_server.runtime.pacing import yield_to_loop

_MESSAGES_PER_YIELD = 4096  # read before other greenlets get to run


def weigh(message: Message) -> int:
    """A rough token count that is the same in every process and on every turn."""
    size = byte_length(message.reasoning) if message.reasoning else 0
    for part in message.parts:
        size += byte_length(part) if isinstance(part, str) else 4 * IMAGE_TOKENS
    for call in message.tool_calls:
        size += byte_length(call.arguments) + len(call.name) + len(call.id) + 12 * MESSAGE_TOKENS
    return (size + len(message.name) + len(message.tool_call_id)) // 4 + MESSAGE_TOKENS


class Outline:
    """Cuts are numbered from 0, which keeps everything, to `last`, which keeps only what must stay.

    A cut keeps the system messages, the opening exchange, and all from the start of some turn on. In a long
    turn it may start at one of the assistant's steps, and then keeps that turn's user message as well.
    """

    def __init__(self, messages: Sequence[Message], fixed: int, context: int) -> None:
        """`fixed` is the weight of all that the prompt holds besides these messages."""
        self._messages = messages
        self._systems: list[int] = []
        self._users: list[int] = []
        self._before = [0]  # for each message, the weight of those before it, system messages aside
        self._starts = [0]
        self.fixed = fixed
        self._read(context)
        self._opening = self._find_opening(small=(context * 3 // 4 - self.fixed) // 6)
        self.newest = len(self._starts) - 1  # the last cut that keeps the opening exchange
        self.last = self.newest + bool(self._opening)

    def position(self, cut: int) -> int:
        """How far into the conversation the cut is, counted from the end of the opening exchange."""
        start = self._starts[cut]
        return self._before[start] - self._weight_of(
            self._opening[: bisect.bisect_left(self._opening, start)]
        )

    def weight(self, cut: int) -> int:
        start = self._starts[min(cut, self.newest)]
        return self.fixed + self._weight_of(self._pinned(cut)) + self._before[-1] - self._before[start]

    def keep(self, cut: int) -> list[Message]:
        start = self._starts[min(cut, self.newest)]
        earlier = sorted(self._systems[: bisect.bisect_left(self._systems, start)] + self._pinned(cut))
        return [*[self._messages[index] for index in earlier], *self._messages[start:]]

    def _pinned(self, cut: int) -> list[int]:
        start = self._starts[min(cut, self.newest)]
        pinned = self._opening[: bisect.bisect_left(self._opening, start)] if cut <= self.newest else []
        users = bisect.bisect_right(self._users, start)
        if users and self._users[users - 1] < start and self._users[users - 1] not in pinned:
            pinned.append(self._users[users - 1])
        return pinned

    def _weight_of(self, indexes: list[int]) -> int:
        return sum([self._before[index + 1] - self._before[index] for index in indexes])

    def _read(self, context: int) -> None:
        starts, before = self._starts, self._before
        callers: dict[str, int] = {}
        total = turn_began = last_caller = 0
        previous = "user"
        steps: list[int] = []  # cuts inside the current turn, used only if it proves long
        for index, message in enumerate(self._messages):
            if index % _MESSAGES_PER_YIELD == _MESSAGES_PER_YIELD - 1:
                yield_to_loop()
            role = message.role
            if role == "system":
                self._systems.append(index)
                self.fixed += weigh(message)
                before.append(total)
                continue
            if role == "user":
                if self._users:
                    starts.append(index)
                self._users.append(index)
                turn_began, steps = total, []
            elif role == "assistant":
                if previous != "user":
                    steps.append(index)
                last_caller = index
                for call in message.tool_calls:
                    callers[call.id] = index
            else:
                caller = callers.get(message.tool_call_id, last_caller)
                while starts[-1] > caller:
                    starts.pop()
                while steps and steps[-1] > caller:
                    steps.pop()
                if self._users and starts[-1] < caller < self._users[-1]:
                    starts.append(caller)  # in place of the turn that began between the call and this result
            previous = role
            total += weigh(message)
            before.append(total)
            if steps and total - turn_began > (context - self.fixed) // 8:
                starts += steps
                steps = []

    def _find_opening(self, small: int) -> list[int]:
        """The first turn; or, if that was a long run of steps, its question and its last step."""
        messages, starts, before = self._messages, self._starts, self._before
        second = next((cut for cut, start in enumerate(starts) if cut and messages[start].role == "user"), 0)
        if not second:
            return []
        end, last_step = starts[second], starts[second - 1]
        indexes: Iterable[int]
        if before[end] <= small:
            indexes = range(end)
        else:
            question = self._users[: bisect.bisect_left(self._users, last_step)][-1:]
            if not question or self._weight_of(question) + before[end] - before[last_step] > small:
                return []
            indexes = itertools.chain(question, range(last_step, end))
        return [index for index in indexes if messages[index].role != "system"]
