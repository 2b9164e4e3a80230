"""Writes rules as the plain GBNF that every llama.cpp build reads alike."""

from itertools import groupby, takewhile

from llm_server.constraints import charsets
from llm_server.constraints.forms import (
    Chars,
    Either,
    Exactly,
    Form,
    Repeat,
    Rule,
    Rules,
    Series,
    either,
    repeat,
    series,
)
from llm_server.constraints.limits import Budget, Unsupported

# llama.cpp drops a grammar with a count near 2,000, and spends a rule on each optional repeat.
_MAX_COUNT = 500
_BLOCK = 100
_ENDLESS = 10**7  # no reply is this long


def write_gbnf(rules: Rules, budget: Budget) -> str:
    return _Writer(rules, budget).all_rules()


class _Writer:
    def __init__(self, rules: Rules, budget: Budget) -> None:
        self.rules = rules
        self.budget = budget
        self.todo: list[Form] = [Rule("root")]
        self.names = {self.todo[0]: "root"}

    def all_rules(self) -> str:
        lines = []
        for form in self.todo:
            body = self.rules[form.name] if isinstance(form, Rule) else form
            lines.append(f"{self.names[form]} ::= {self.text(body, top=True)}\n")
        return "".join(lines)

    def name(self, form: Form) -> str:
        if form not in self.names:
            self.names[form] = f"r{len(self.todo)}"
            self.todo.append(form)
        return self.names[form]

    def text(self, form: Form, *, top: bool = False) -> str:
        self.budget.spend(2)
        if isinstance(form, Exactly):
            self.budget.spend(len(form.text) // 4)
            return '"' + "".join([_escaped(ord(character)) for character in form.text]) + '"'
        if isinstance(form, Series):
            return " ".join([self.text(item) for item in form.items])
        if isinstance(form, Chars) and (top or len(form.ranges) < 4):
            self.budget.spend(len(form.ranges))
            ends = [map(_escaped, sorted({low, high})) for low, high in form.ranges]
            return "[" + "".join(["-".join(pair) for pair in ends]) + "]"
        if isinstance(form, Either):
            texts = sorted([item.text for item in form.items if isinstance(item, Exactly)])
            others = [self.text(item) for item in form.items if not isinstance(item, Exactly)]
            options = " | ".join(others + self.branches(texts))
            return options if top else f"({options})"
        if isinstance(form, Repeat) and top:
            return self.counted(form)
        return self.name(form)

    def branches(self, texts: list[str]) -> list[str]:
        """Shares the starts of sorted texts, or the engine would try each one against every token."""
        branches = []
        for _, run in groupby(texts, key=lambda text: text[:1]):
            group = list(run)
            self.budget.spend(len(group))
            same = takewhile(lambda pair: pair[0] == pair[1], zip(group[0], group[-1], strict=False))
            start = "".join([character for character, _ in same])
            branch = self.text(Exactly(start))
            if len(group) > 1:
                branch += f" ({' | '.join(self.branches([text[len(start) :] for text in group]))})"
            branches.append(branch)
        return branches

    def counted(self, form: Repeat) -> str:
        item, low = form.item, form.low
        high = None if form.high is None or form.high >= _ENDLESS else form.high
        if low >= _ENDLESS:
            raise Unsupported(f"no reply can reach the repeat count {low:,}")
        if max(low, high or 0) <= _MAX_COUNT:
            self.budget.spend(max(low, high or 0) // 4)
            # A group would multiply the count by the rules inside it; a name does not.
            return f"{self.name(item)}{{{low},{'' if high is None else high}}}"
        block = Repeat(item, _BLOCK, _BLOCK)
        if low:
            start = series(repeat(block, low // _BLOCK, low // _BLOCK), repeat(item, *[low % _BLOCK] * 2))
            return self.text(series(start, repeat(item, 0, high and high - low)))
        blocks, rest = divmod(high or 0, _BLOCK)
        shorter = series(repeat(block, 0, blocks - 1), repeat(item, 0, _BLOCK - 1))
        return self.text(either([shorter, series(repeat(block, blocks, blocks), repeat(item, 0, rest))]))


def _escaped(point: int) -> str:
    character = chr(point)
    if character.isprintable() and character not in '"\\[]^-':
        return character
    if not charsets.holds(charsets.WRITABLE, point):
        raise Unsupported(f"an engine cannot write the character U+{point:04X}")
    return f"\\x{point:02X}" if point < 0x100 else f"\\U{point:08X}"
