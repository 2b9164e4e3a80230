"""Writes rules as the plain GBNF that vLLM and every llama.cpp build read alike."""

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
from llm_server.constraints.json_rules import CHARACTER
from llm_server.constraints.limits import Budget, Unsupported

# llama.cpp drops a grammar with a count near 2,000, and spends a rule on each optional repeat.
_MAX_COUNT = 500
_BLOCK = 100
_ENDLESS = 10**7  # no reply is this long
_MAX_INLINED_RULES, _MAX_INLINED_OPTIONS = 2, 8
_QUOTE = Exactly('"')


def write_gbnf(rules: Rules, budget: Budget, *, xgrammar: bool = False) -> str:
    return (_XgrammarWriter if xgrammar else _Writer)(rules, budget).all_rules()


class _Writer:
    max_inlined_ranges = 3  # a larger class of characters gets a rule of its own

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
        if isinstance(form, Chars) and (top or len(form.ranges) <= self.max_inlined_ranges):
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
        """Factor out sorted texts' common prefixes, or the engine tries each against every token."""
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
            # Repeat a named rule: llama.cpp multiplies a group's count by the number of rules inside it.
            return f"{self.name(item)}{{{low},{'' if high is None else high}}}"
        block = Repeat(item, _BLOCK, _BLOCK)
        if low:
            start = series(repeat(block, low // _BLOCK, low // _BLOCK), repeat(item, *[low % _BLOCK] * 2))
            return self.text(series(start, repeat(item, 0, high and high - low)))
        blocks, rest = divmod(high or 0, _BLOCK)
        shorter = series(repeat(block, 0, blocks - 1), repeat(item, 0, _BLOCK - 1))
        return self.text(either([shorter, series(repeat(block, blocks, blocks), repeat(item, 0, rest))]))


class _XgrammarWriter(_Writer):
    """Writes free text in the two shapes for which xgrammar works out the allowed tokens in advance.

    In any other it tries the whole vocabulary at each step, which holds up every request in the engine.
    """

    max_inlined_ranges = 16

    def all_rules(self) -> str:
        unescaped = "unescaped ::= [^\\u0000-\\u001F\\u0022\\u005C]\n"
        return super().all_rules() + unescaped * (CHARACTER in self.rules)

    def text(self, form: Form, *, top: bool = False) -> str:
        match form:
            case Series((first, Repeat(Rule(name), low, int(high)), last)) if name == CHARACTER:
                if first == last == _QUOTE and low <= high < _ENDLESS:
                    # The first shape. As in vLLM's own grammars, a string of bounded length has no escapes.
                    return f"{self.text(first)} unescaped{{{low},{high}}} {self.text(last)}"
        return super().text(form, top=top)

    def counted(self, form: Repeat) -> str:
        if form.high is not None and form.high < _ENDLESS:
            return super().counted(form)
        if form.low:
            return self.text(series(repeat(form.item, form.low, form.low), Repeat(form.item, 0, None)))
        # The second shape: a rule that is a class of characters and then itself.
        options = self.options(form.item, 0)
        texts = [self.text(option, top=isinstance(option, Chars)) for option in options]
        return " | ".join(['""', *[f"{text} {self.name(form)}" for text in texts]])

    def options(self, form: Form, depth: int) -> list[Form]:
        """The alternatives of `form`, through the rules and groups that wrap them."""
        self.budget.spend(1)
        if isinstance(form, Rule) and depth < _MAX_INLINED_RULES:
            return self.options(self.rules[form.name], depth + 1)
        if isinstance(form, Either) and len(form.items) <= _MAX_INLINED_OPTIONS:
            return [option for item in form.items for option in self.options(item, depth)]
        return [form]


def _escaped(point: int) -> str:
    character = chr(point)
    if character.isprintable() and character not in '"\\[]^-':
        return character
    if not charsets.holds(charsets.WRITABLE, point):
        raise Unsupported(f"an engine cannot write the character U+{point:04X}")
    # Not \xHH: vLLM's xgrammar takes any hex digits that follow it as part of the number.
    return f"\\u{point:04X}" if point < 0x10000 else f"\\U{point:08X}"
