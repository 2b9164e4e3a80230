"""Turns a pattern into one rule for each state of its automaton.

However ambiguous the pattern, the engine then tracks few parses, meets no repeat count and never
enters a dead end. Lookaheads and anchors, which GBNF lacks, are gone.
"""

from collections.abc import Callable

from llm_server.constraints import charsets
from llm_server.constraints.charsets import WRITABLE, Ranges
from llm_server.constraints.forms import EMPTY, NOTHING, Chars, Form, Rule, Rules, either, series
from llm_server.constraints.limits import MAX_STATES, Budget, Unsupported
from llm_server.constraints.walker import AFTER_OTHER, AFTER_WORD, START, Walker

_MAX_AMBIGUOUS_STATES = 1_000  # the engine may have to follow all of these at once

# By state: whether it accepts, and the characters that lead to each next state.
Automaton = list[tuple[bool, dict[int, Ranges]]]


def add_pattern(rules: Rules, form: Form, budget: Budget, spell: Callable[[Ranges], Form] = Chars) -> Form:
    """Add a pattern's rules, and return its start. `spell` says how a character is written, as in JSON."""
    walker = Walker(form, budget)
    automaton = _explore(walker, budget, merge=True) or _explore(walker, budget, merge=False)
    alive = _alive(automaton)
    budget.spend(sum([2 + 4 * len(edges) for _, edges in automaton]))
    base = len(rules)
    names = {state: Rule(f"{base}.{state}") for state in sorted(alive)}
    for state, name in names.items():
        ends, edges = automaton[state]
        ways = [series(spell(ranges), names[target]) for target, ranges in edges.items() if target in alive]
        rules[name.name] = either([*ways, EMPTY] if ends else ways)
    return names.get(0, NOTHING)


def _explore(walker: Walker, budget: Budget, *, merge: bool) -> Automaton:
    """Build the automaton: with `merge` a DFA, or [] if that would be far larger than the pattern."""
    found = [(walker.first, START)]
    numbers = {found[0]: 0}
    automaton: Automaton = []
    sides = [(charsets.common(WRITABLE, charsets.inverse(walker.word)), AFTER_OTHER)]
    if walker.word:
        sides.append((walker.word, AFTER_WORD))
    size = 0
    for states, before in found:
        size += len(states)
        if merge and size > 2_000 + 8 * len(walker.stacks):
            return []
        if len(found) > (MAX_STATES if merge else _MAX_AMBIGUOUS_STATES):
            limit = f"{MAX_STATES:,}" if merge else f"{_MAX_AMBIGUOUS_STATES:,} ambiguous"
            raise Unsupported(f"the pattern's repeat counts need more than {limit} states")
        ends, ways = walker.moves(states, before)
        edges: dict[int, Ranges] = {}
        pieces = walker.split(ways) if merge else [(ranges, frozenset([state])) for ranges, state in ways]
        for ranges, targets in pieces:
            for side, after in sides:
                budget.spend(2 + (len(ranges) + len(side)) // 16)
                if shared := charsets.common(ranges, side):
                    number = numbers.setdefault((targets, after), len(found))
                    if number == len(found):
                        found.append((targets, after))
                    edges[number] = charsets.merged(edges[number] + shared) if number in edges else shared
        automaton.append((ends, edges))
    return automaton


def _alive(automaton: Automaton) -> set[int]:
    """The states from which an accepting state can be reached."""
    sources: dict[int, list[int]] = {}
    for state, (_, edges) in enumerate(automaton):
        for target in edges:
            sources.setdefault(target, []).append(state)
    todo = [state for state, (ends, _) in enumerate(automaton) if ends]
    alive = set(todo)
    while todo:
        fresh = set(sources.get(todo.pop(), ())) - alive
        alive |= fresh
        todo += fresh
    return alive
