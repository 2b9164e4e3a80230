"""Matches a form by following all of its parses at once, a character at a time, with no backtracking.

A state is what is still to be read: a stack of forms, named by a number. llama.cpp follows a grammar
in the same way, so the number of states that are alive here is also what the engine will have to carry.
"""

from collections.abc import Iterable
from itertools import pairwise

from llm_server.constraints import charsets
from llm_server.constraints.charsets import ALL, Ranges
from llm_server.constraints.forms import (
    ANYTHING,
    NOTHING,
    Ahead,
    Anchor,
    Chars,
    Either,
    Exactly,
    Form,
    Repeat,
    Rule,
    Rules,
    Series,
    parts,
    repeat,
)
from llm_server.constraints.limits import Budget

START, AFTER_WORD, AFTER_OTHER = range(3)  # the kind of the previous character, for anchors
_END = 0

States = frozenset[int]
Moves = tuple[bool, list[tuple[Ranges, int]]]  # whether the text may end here, and the outgoing edges


class _AllOf(Form, frozen=True):
    states: States


class _NoneOf(Form, frozen=True):
    states: States


class Walker:
    def __init__(self, form: Form, budget: Budget, rules: Rules | None = None) -> None:
        self.stacks: list[tuple[Form, int]] = [(NOTHING, _END)]  # the top, and the state below it
        self._numbers: dict[tuple[Form, int], int] = {}
        self._moves: dict[tuple[int, int], Moves] = {}
        self._pieces: dict[tuple[Ranges, ...], list[tuple[Ranges, tuple[int, ...]]]] = {}
        self._in_progress: set[int] = set()
        self._loops = 0
        self._budget = budget
        self._rules = rules or {}
        self._anything = self._push(ANYTHING, _END)
        self._nothing = self._push(NOTHING, _END)
        boundaries = any(
            isinstance(part, Anchor) and part.at in ("boundary", "inside") for part in parts(form)
        )
        self.word = charsets.shorthand("w", only_ascii=False) if boundaries else ()
        self.first = frozenset([self._push(form, _END)])

    def matches(self, text: str) -> bool:
        states, before = self.first, START
        known: dict[tuple[States, int, str], tuple[States, int]] = {}
        for offset in range(0, len(text), 64):
            self._budget.spend(16)
            for character in text[offset : offset + 64]:
                key = (states, before, character)
                if key not in known:
                    point = ord(character)
                    edges = self.moves(states, before)[1]
                    known[key] = (
                        frozenset([target for ranges, target in edges if charsets.holds(ranges, point)]),
                        AFTER_WORD if charsets.holds(self.word, point) else AFTER_OTHER,
                    )
                states, before = known[key]
            if not states or self._anything in states:
                return bool(states)
        return self.moves(states, before)[0]

    def moves(self, states: Iterable[int], before: int) -> Moves:
        ends = False
        edges: list[tuple[Ranges, int]] = []
        for state in states:
            may_end, ways = self._moves.get((state, before)) or self._compute_moves(state, before)
            ends |= may_end
            edges += ways
            self._budget.spend(1 + len(ways))
        return ends, edges

    def split(self, edges: list[tuple[Ranges, int]]) -> list[tuple[Ranges, States]]:
        """The same edges over sets of characters that do not overlap."""
        targets: dict[Ranges, list[int]] = {}
        for ranges, target in edges:
            targets.setdefault(ranges, []).append(target)
        sets, groups = tuple(targets), list(targets.values())
        self._budget.spend(sum(map(len, sets)) // 16)
        if sets not in self._pieces:
            self._pieces[sets] = self._cut(sets)
        result = []
        for ranges, members in self._pieces[sets]:
            states = frozenset([target for member in members for target in groups[member]])
            self._budget.spend(2 + len(states) // 4)
            result.append((ranges, frozenset([self._anything]) if self._anything in states else states))
        return result

    def _cut(self, sets: tuple[Ranges, ...]) -> list[tuple[Ranges, tuple[int, ...]]]:
        changes: dict[int, set[int]] = {}
        for number, ranges in enumerate(sets):
            self._budget.spend(len(ranges))
            for low, high in ranges:
                changes.setdefault(low, set()).add(number)
                changes.setdefault(high + 1, set()).add(number)
        inside: set[int] = set()
        pieces: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for low, after in pairwise(sorted(changes)):
            inside ^= changes[low]
            self._budget.spend(1 + len(inside) // 8)
            if inside:
                pieces.setdefault(tuple(sorted(inside)), []).append((low, after - 1))
        return [(tuple(ranges), members) for members, ranges in pieces.items()]

    def _push(self, form: Form, below: int) -> int:
        number = self._numbers.setdefault((form, below), len(self.stacks))
        if number == len(self.stacks):
            self.stacks.append((form, below))
        return number

    def _compute_moves(self, state: int, before: int) -> Moves:
        if state in self._in_progress:  # an anchor inside a repeat has come round without reading anything
            self._loops += 1
            return False, []
        loops = self._loops
        self._in_progress.add(state)
        moves = self._closure(state, before)
        self._in_progress.remove(state)
        if loops == self._loops or not self._in_progress:
            self._moves[state, before] = moves
        return moves

    def _closure(self, state: int, before: int) -> Moves:
        ends = False
        edges: list[tuple[Ranges, int]] = []
        todo, seen = [state], set()
        while todo:
            state = todo.pop()
            if state in seen:
                continue
            seen.add(state)
            self._budget.spend(3)
            form, below = self.stacks[state]
            if state == _END:
                ends = True
            elif isinstance(form, Chars):
                edges.append((form.ranges, below))
            elif isinstance(form, _AllOf | _NoneOf):
                may_end, ways = self._combine(form, before)
                ends |= may_end
                edges += ways
            elif isinstance(form, Anchor) and form.at == "end":
                ends |= self.moves([below], before)[0]
            else:
                todo += self._unfold(form, below, before)
        return ends, edges

    def _unfold(self, form: Form, below: int, before: int) -> list[int]:
        """The states that this one leads to without reading a character."""
        if isinstance(form, Either):
            return [self._push(item, below) for item in form.items]
        if isinstance(form, Rule):
            return [self._push(self._rules[form.name], below)]
        if isinstance(form, Repeat):
            rest = repeat(form.item, max(form.low - 1, 0), form.high and form.high - 1)
            again = self._push(form.item, below if form.high == 1 else self._push(rest, below))
            return [again] if form.low else [again, below]
        if isinstance(form, Anchor):
            if form.at == "start":
                return [below] if before == START else []
            form = Ahead(Chars(self.word), negative=(before == AFTER_WORD) == (form.at == "boundary"))
        if isinstance(form, Ahead):
            ahead = self._push(form.item, self._anything)
            return [self._all_of([self._none_of(frozenset([ahead])) if form.negative else ahead, below])]
        assert isinstance(form, Series | Exactly)
        items = form.items if isinstance(form, Series) else [Chars(((n, n),)) for n in map(ord, form.text)]
        self._budget.spend(2 * len(items))
        for item in reversed(items):
            below = self._push(item, below)
        return [below]

    def _combine(self, form: _AllOf | _NoneOf, before: int) -> Moves:
        if isinstance(form, _NoneOf):
            ends, edges = self.moves(form.states, before)
            pieces = self.split([*edges, (ALL, self._nothing)])
            edges = [(ranges, self._none_of(states - {self._nothing})) for ranges, states in pieces]
            return not ends, [edge for edge in edges if edge[1] != self._nothing]
        ends, edges = True, [(ALL, self._anything)]
        for state in form.states:
            may_end, ways = self.moves([state], before)
            ends &= may_end
            self._budget.spend(len(edges) * sum([3 + len(ranges) // 16 for ranges, _ in ways]))
            edges = [
                (shared, self._all_of([target, other]))
                for ranges, target in edges
                for others, other in ways
                if (shared := charsets.common(ranges, others))
            ]
        return ends, edges

    def _all_of(self, states: list[int]) -> int:
        flat: set[int] = set()
        for state in states:
            top = self.stacks[state][0]
            flat |= top.states if isinstance(top, _AllOf) else {state}
        flat.discard(self._anything)
        if len(flat) > 1:
            return self._push(_AllOf(frozenset(flat)), _END)
        return flat.pop() if flat else self._anything

    def _none_of(self, states: States) -> int:
        if self._anything in states:
            return self._nothing
        return self._push(_NoneOf(states), _END) if states else self._anything
