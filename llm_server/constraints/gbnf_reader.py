"""Reads a user's GBNF. The engine is sent what we write from it, never the user's own text."""

import re

from llm_server.constraints import charsets
from llm_server.constraints.charsets import WRITABLE
from llm_server.constraints.forms import Chars, Exactly, Form, Rule, Rules, either, parts, repeat, series
from llm_server.constraints.limits import MAX_DEPTH, Budget, Unsupported

_TOKEN = re.compile(
    r"""(?P<space>\s++|\#[^\r\n]*+)
      | (?P<head>[\w-]++)\s*+::=
      | (?P<name>[\w-]++)
      | "(?P<text>(?:[^"\\]++|\\.)*+)"
      | \[(?P<set>(?:[^\]\\]++|\\.)*+)\]
      | (?P<count>[*+?]|\{\s*+\d{1,18}\s*+(?:,\s*+\d{0,18}\s*+)?\})
      | (?P<mark>[()|.])
      | (?P<end>\Z)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"(?:\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U00(?:0[0-9A-Fa-f]|10)[0-9A-Fa-f]{4}|\\.|.)"
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


def read_gbnf(source: str, budget: Budget) -> Rules:
    reader = _Reader(source.removeprefix("\ufeff"), budget)
    rules: Rules = {}
    while reader.kind == "head":
        if reader.value in rules:
            raise reader.fault(f"a second definition of '{reader.value}'")
        name = reader.advance()
        rules[name] = reader.options(0)
    if reader.kind != "end":
        raise reader.fault(f"'{reader.value[:40]}' where a rule such as root ::= \"a\" should start")
    if "root" not in rules:
        raise Unsupported("the grammar has no rule named 'root'")
    for form in rules.values():
        for part in parts(form):
            budget.spend()
            if isinstance(part, Rule) and part.name not in rules:
                raise Unsupported(f"the grammar uses the rule '{part.name[:80]}' but does not define it")
    return rules


class _Reader:
    def __init__(self, source: str, budget: Budget) -> None:
        self.source = source
        self.budget = budget
        self.start = self.end = 0
        self.kind = self.value = ""
        self.advance()

    def fault(self, what: str) -> Unsupported:
        line = self.source.count("\n", 0, self.start) + 1
        return Unsupported(f"line {line} of the grammar has {what}")

    def advance(self) -> str:
        """Moves to the next token and gives the value of the one that it leaves."""
        left, self.kind = self.value, "space"
        while self.kind == "space":
            self.budget.spend(3)
            self.start = self.end
            token = _TOKEN.match(self.source, self.start)
            if not token:
                text = self.source[self.start : self.start + 20].splitlines()[0]
                if text.startswith(("<", "!<")):
                    raise self.fault(f"the token reference {text!r}; write its text in quotes")
                raise self.fault(f"{text!r}, which is not GBNF")
            self.kind = token.lastgroup or ""
            self.value, self.end = token[self.kind], token.end()
        return left

    def take(self, mark: str) -> bool:
        return self.kind == "mark" and self.value == mark and bool(self.advance())

    def options(self, depth: int) -> Form:
        options: list[list[Form]] = [[]]
        while self.kind not in ("head", "end") and (self.kind, self.value) != ("mark", ")"):
            if self.take("|"):
                options.append([])
                continue
            item, nesting = self.atom(depth), depth
            while self.kind == "count":
                nesting = self.deeper(nesting)
                counts = [count.strip() for count in _COUNTS.get(self.value, self.value)[1:-1].split(",")]
                if counts[-1] and int(counts[-1]) < int(counts[0]):
                    raise self.fault(f"the backward repeat count {self.value}")
                item = repeat(item, int(counts[0]), int(counts[-1]) if counts[-1] else None)
                self.advance()
            options[-1].append(item)
        return either([series(*items) for items in options])

    def deeper(self, depth: int) -> int:
        if depth == MAX_DEPTH:
            raise self.fault(f"groups or repeats nested more than {MAX_DEPTH} deep")
        return depth + 1

    def atom(self, depth: int) -> Form:
        if self.take("."):
            return Chars(WRITABLE)
        if self.take("("):
            group = self.options(self.deeper(depth))
            if not self.take(")"):
                raise self.fault("the end of a rule with an unclosed '('")
            return group
        if self.kind == "count":
            raise self.fault("nothing to repeat")
        self.budget.spend(len(self.value))
        form: Form = Rule(self.value)
        if self.kind == "text":
            form = Exactly("".join(map(self.character, _CHARACTERS.findall(self.value))))
        elif self.kind == "set":
            pairs = _RANGES.findall(self.value.removeprefix("^"))
            ranges = [(ord(self.character(low)), ord(self.character(high or low))) for low, high in pairs]
            if not ranges or any(high < low for low, high in ranges):
                raise self.fault("an empty set or a backward range")
            members = charsets.merged(ranges)
            members = charsets.common(
                charsets.inverse(members) if self.value[0] == "^" else members, WRITABLE
            )
            form = Chars(members) if members else either([])
        self.advance()
        return form

    def character(self, written: str) -> str:
        if len(written) > 2:
            return chr(int(written[2:], 16))
        if len(written) == 2 and written[1].isalnum():
            if written[1] not in "nrt":
                raise self.fault(f"the unknown escape {written}")
            return {"n": "\n", "r": "\r", "t": "\t"}[written[1]]
        return written[-1]
