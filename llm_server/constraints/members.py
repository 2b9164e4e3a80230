"""Which of an object's named properties may be written or left out, given those before them.

Properties are written in a fixed order, so `required`, `dependentRequired` and the limits on their number
can all be followed by a small automaton, with one layer of states for each property.
"""

from typing import NamedTuple

from llm_server.constraints.limits import Budget, Unsupported

_MAX_EXTRA_STATES = 2_000  # beyond the one that each property has anyway


class State(NamedTuple):
    written: int = 0  # properties so far, counted only as far as a limit needs
    needed: frozenset[str] = frozenset()  # later properties that a written one depends on
    barred: frozenset[str] = frozenset()  # later properties that depend on one that was left out


class Moves(NamedTuple):
    """The next state if a property is written, and if it is left out. None where that is not allowed."""

    write: State | None
    skip: State | None


def member_states(
    names: list[str],
    required: set[str],
    dependencies: dict[str, set[str]],
    low: int,
    high: int | None,
    budget: Budget,
) -> tuple[list[dict[State, Moves]], list[State]]:
    """The moves at each property, and the states after the last. The caller holds those to `low`."""
    dependents: dict[str, set[str]] = {}
    for name, targets in dependencies.items():
        budget.spend(len(targets))
        for target in targets:
            dependents.setdefault(target, set()).add(name)
    later, layers, states, extra_states = set(names), [], [State()], 0
    for name in names:
        later.remove(name)
        needs = (dependencies.get(name, set()) & later) - required
        bars = dependents.get(name, set()) & later
        layer = {}
        for state in states:
            needed, barred = state.needed - {name}, state.barred - {name}
            budget.spend((len(needed) + len(barred) + len(needs) + len(bars)) // 8)
            written = min(state.written + 1, low) if high is None else state.written + 1
            may_write = name not in state.barred and (high is None or written <= high)
            may_skip = name not in required and name not in state.needed
            layer[state] = Moves(
                State(written, needed | needs, barred) if may_write else None,
                State(state.written, needed, barred | bars) if may_skip else None,
            )
        layers.append(layer)
        states = list(dict.fromkeys([after for moves in layer.values() for after in moves if after]))
        extra_states += max(len(states) - 1, 0)
        if extra_states > _MAX_EXTRA_STATES:
            raise Unsupported(
                "'minProperties', 'maxProperties' and 'dependentRequired' (or 'dependencies') "
                "leave too many combinations of properties"
            )
    return layers, states
