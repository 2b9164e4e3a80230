"""Chooses the cut that fits a conversation into its budget and keeps the prompt's start still.

Cuts lie on a grid that is laid over the conversation from its first message, so a turn added at the end
moves none of them. Counts only decide which is the first to fit.
"""

import bisect
from collections.abc import Callable, Sequence

from msgspec import Struct

from llm_server.generation import Call, Message
from llm_server.prompt.meter import OVERSIZE_FACTOR, Meter, Size
from llm_server.prompt.outline import Outline

_STEP = 0.3  # of the context
_STEP_RANGE = (0.22, 0.55)  # of the room for history; wide, so that the step seldom changes between turns
_CAUTION = (1, 1, 0.8, 0.5)  # the share of the budget that each count aims at, while none has fitted


class Trimmed(Struct, frozen=True):
    call: Call
    kept: Sequence[Message]
    size: Size


def trim(
    outline: Outline, render: Callable[[Sequence[Message]], Call], meter: Meter, context: int, budget: int
) -> Trimmed:
    """The longest prompt on the grid that is within `budget`, or else the shortest that there is."""
    calls: dict[int, Call] = {}
    tried: dict[int, Trimmed] = {}

    def call_at(cut: int) -> Call:
        if cut not in calls:
            calls[cut] = render(outline.keep(cut))
        return calls[cut]

    def attempt(cut: int) -> Trimmed:
        if cut not in tried:
            tried[cut] = Trimmed(call_at(cut), outline.keep(cut), meter.measure(call_at(cut)))
        return tried[cut]

    # Cuts below `lowest` are too long, and `fitting` is the lowest that is known to fit.
    lowest = _first_within(outline, OVERSIZE_FACTOR * context, 0)
    fitting: int | None = None
    density = 1.0  # tokens for each unit of weight
    step = _step(outline, density, context, budget)
    if cut := _on_grid(outline, _first_within(outline, budget, lowest), step):
        density = max(meter.estimate(call_at(cut)).most, 1) / outline.weight(cut)
    for number in range(len(_CAUTION)):
        if lowest > outline.newest:
            break
        if number < 2:
            step = _step(outline, density, context, budget)
        # A near miss is worth a count once there is a cut to fall back on.
        aim = budget * (_CAUTION[number] if fitting is None else 1.05)
        first = _first_within(outline, aim / density, lowest)
        cut = _on_grid(outline, first if fitting is None else min(first, fitting), step)
        if cut in tried and tried[cut].size.most <= budget:
            return tried[cut]
        size = attempt(cut).size
        density = max(size.most, 1) / outline.weight(cut)
        if size.most > budget:
            lowest = cut + 1
        elif fitting is None or cut < fitting:
            fitting = cut
    if fitting is not None:
        return tried[fitting]
    if lowest <= outline.newest and attempt(outline.newest).size.most <= budget:
        return tried[outline.newest]
    return attempt(outline.last)


def _first_within(outline: Outline, weight: float, lowest: int) -> int:
    cuts = range(outline.newest)
    return bisect.bisect_left(cuts, True, lo=lowest, key=lambda cut: outline.weight(cut) <= weight)


def _step(outline: Outline, density: float, context: int, budget: int) -> int:
    """Only ever doubled or halved, so that the grids of all tokenizers and budgets share their points."""
    room = max(budget / density - outline.fixed, 1)
    step = max(int(context * _STEP), 1)
    while step > 1 and step > room * _STEP_RANGE[1]:
        step //= 2
    while step < room * _STEP_RANGE[0]:
        step *= 2
    return step


def _on_grid(outline: Outline, first: int, step: int) -> int:
    """The nearest cut from `first` on whose turn lies across a grid point, or follows a very long turn."""
    if first == 0 or outline.position(first) - outline.position(first - 1) >= step:
        return first
    while step:
        point = (outline.position(first) // step + 1) * step
        beyond = bisect.bisect_left(range(outline.newest + 1), point, lo=first, key=outline.position)
        if beyond <= outline.newest:
            return beyond - 1
        step //= 2  # the next point is in the newest turn, and cutting there would drop all the history
    return first
