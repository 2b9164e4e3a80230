"""Finds the rules that would make llama.cpp drop a grammar, run into a dead end or stall."""

import math
import random
from collections import Counter
from collections.abc import Callable

from llm_server.constraints.forms import (
    NOTHING,
    Either,
    Exactly,
    Form,
    Repeat,
    Rule,
    Rules,
    Series,
    either,
    parts,
    repeat,
    series,
)
from llm_server.constraints.limits import Budget, TooComplex, Unsupported
from llm_server.constraints.walker import AFTER_OTHER, States, Walker

_MAX_FIRST_PATHS = 100_000
_MAX_PARSES = 100
_SEARCH_STEPS = 500_000
_WALKS = 20
_STALL_CHARACTERS = 80  # a random walk ends after this many characters in which its parses do not grow


def without_dead_ends(rules: Rules, budget: Budget) -> Rules:
    """Remove every alternative that can never finish. That may remove the root rule."""
    finite = _rules_with(rules, budget, lambda _: True)

    def pruned(form: Form) -> Form:
        budget.spend(2)
        if isinstance(form, Series):
            return series(*map(pruned, form.items))
        if isinstance(form, Either):
            return either(map(pruned, form.items))
        if isinstance(form, Repeat):
            return repeat(pruned(form.item), form.low, form.high)
        return NOTHING if isinstance(form, Rule) and form.name not in finite else form

    return {name: pruned(form) for name, form in rules.items() if name in finite}


def check_progress(rules: Rules, budget: Budget) -> None:
    """Refuse left recursion, and long repeats of something that can be empty."""
    blank = _rules_with(rules, budget, _is_blank)
    first_paths: dict[str, int | None] = {}

    def count(form: Form) -> int:
        """The ways to reach a first character. llama.cpp walks each of them when it loads a grammar."""
        budget.spend()
        if isinstance(form, Either):
            return sum(map(count, form.items))
        if isinstance(form, Repeat):
            return count(form.item)
        if isinstance(form, Series):
            total = 0
            for item in form.items:
                total += count(item)
                if not _has(item, blank, _is_blank, budget):
                    break
            return total
        if not isinstance(form, Rule):
            return 1
        if form.name not in first_paths:
            first_paths[form.name] = None
            first_paths[form.name] = count(rules[form.name])
        known = first_paths[form.name]
        if known is None:
            raise Unsupported(f"the rule '{form.name[:80]}' is left-recursive")
        if known > _MAX_FIRST_PATHS:
            raise Unsupported(f"one part of it can begin in more than {_MAX_FIRST_PATHS:,} ways")
        return known

    for name, body in rules.items():
        count(Rule(name))
        for part in parts(body):
            if (
                isinstance(part, Repeat)
                and (part.high or math.inf) > 100
                and _has(part.item, blank, _is_blank, budget)
            ):
                raise Unsupported(f"the rule '{name[:80]}' repeats something that can be empty")


def check_ambiguity(rules: Rules) -> None:
    """Search by random walks for a text whose parses multiply, since the engine keeps them all."""
    walker = Walker(Rule("root"), Budget(_SEARCH_STEPS), rules)
    widths = [len(part.items) for body in rules.values() for part in parts(body) if isinstance(part, Either)]
    most = _MAX_PARSES + 4 * max(widths, default=0)  # many options side by side are no danger
    rng = random.Random(0)

    def parses(states: States) -> int:
        return max(Counter([walker.stacks[state][0] for state in states]).values())

    try:
        for _ in range(_WALKS):
            states, record, left = walker.first, 1, _STALL_CHARACTERS
            while left := left - 1:
                ways = [way for _, way in walker.split(walker.moves(states, AFTER_OTHER)[1])]
                if not ways:
                    break
                rng.shuffle(ways)
                states = (
                    max(ways, key=lambda way: (parses(way), len(way))) if rng.random() < 0.97 else ways[0]
                )
                if parses(states) > record:
                    record, left = parses(states), _STALL_CHARACTERS
                if record > most:
                    raise Unsupported(
                        "its options begin alike and nest, so an engine would have to follow ever more "
                        "of them at once; put what tells them apart first"
                    )
    except TooComplex:
        return


def _is_blank(leaf: Form) -> bool:
    return isinstance(leaf, Exactly) and not leaf.text


def _has(form: Form, known: set[str], counts: Callable[[Form], bool], budget: Budget) -> bool:
    """Whether the form has a derivation of only `known` rules and leaves that `counts` accepts."""
    budget.spend()
    if isinstance(form, Series | Either):
        found = (_has(item, known, counts, budget) for item in form.items)
        return all(found) if isinstance(form, Series) else any(found)
    if isinstance(form, Repeat):
        return form.low == 0 or _has(form.item, known, counts, budget)
    return form.name in known if isinstance(form, Rule) else counts(form)


def _rules_with(rules: Rules, budget: Budget, counts: Callable[[Form], bool]) -> set[str]:
    users: dict[str, list[str]] = {}
    for name, body in rules.items():
        for part in parts(body):
            budget.spend()
            if isinstance(part, Rule):
                users.setdefault(part.name, []).append(name)
    known: set[str] = set()
    todo = dict.fromkeys(rules)
    while todo:
        name = todo.popitem()[0]
        if name not in known and _has(rules[name], known, counts, budget):
            known.add(name)
            todo.update(dict.fromkeys(users.get(name, ())))
    return known
