"""Reads a regular expression, in the syntax that Python, JavaScript and Rust share."""

import re

from llm_server.constraints import charsets
from llm_server.constraints.charsets import ALL, Ranges
from llm_server.constraints.forms import EMPTY, Ahead, Anchor, Chars, Form, either, repeat, series
from llm_server.constraints.limits import MAX_DEPTH, MAX_PATTERN, Budget, Unsupported

_COUNT = re.compile(r"[*+?]|\{(\d*),(\d*)\}|\{(\d+)\}", re.ASCII)
_GROUP = re.compile(r"\?(?:(<?[=!])|P?<\w+>|([a-z]*)(?:-([a-z]+))?([:)]))")
_POINT = re.compile(r"(?i:u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2}))|[xu]\{([\dA-Fa-f]{1,6})\}", re.ASCII)
_HEX = re.compile(r"x[\dA-Fa-f]{2}|u[\dA-Fa-f]{4}|U000[\dA-Fa-f]{5}|U0010[\dA-Fa-f]{4}", re.ASCII)
_OCTAL = re.compile(r"0[0-7]{0,2}")
_PROPERTY = re.compile(r"([pP])(?:\{([\w =]{1,40})\}|([A-Z]))")
_POSIX = re.compile(r"\[:[a-z]+:\]")
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "a": 7, "b": 8}
_ANCHORS = {
    "A": Anchor("start"),
    "Z": Anchor("end"),
    "z": Anchor("end"),
    "b": Anchor("boundary"),
    "B": Anchor("inside"),
}
_NEWLINE = Chars(charsets.of("\n"))


class NotRegular(Unsupported):
    """The pattern is well formed, but only a backtracking matcher can follow it."""


def read_pattern(source: str, budget: Budget, *, writing: bool) -> Form:
    r"""With `writing`, allow only texts that match whether \d, \w and \s mean ASCII or Unicode."""
    if len(source) > MAX_PATTERN:
        raise Unsupported(f"a pattern may have at most {MAX_PATTERN:,} characters")
    reader = _Reader(source, budget, writing)
    form = reader.options(0)
    if reader.at < len(source):
        raise reader.fault("an unmatched ')'")
    if reader.irregular:
        raise NotRegular(f"the pattern has {reader.irregular}, which no grammar can enforce")
    return form


class _Reader:
    def __init__(self, source: str, budget: Budget, writing: bool) -> None:
        self.source = source
        self.budget = budget
        self.writing = writing
        self.negated = False  # inside a negation, \d, \w and \s take their wider, Unicode meaning
        self.at = 0
        self.flags: set[str] = set()
        self.irregular = ""

    def fault(self, what: str) -> Unsupported:
        return Unsupported(f"the pattern has {what} at position {self.at}")

    def take(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def match(self, token: "re.Pattern[str]") -> "re.Match[str] | None":
        found = token.match(self.source, self.at)
        if found:
            self.at = found.end()
        return found

    def next(self, missing: str) -> str:
        if self.at == len(self.source):
            raise self.fault(missing)
        self.budget.spend(4)
        self.at += 1
        return self.source[self.at - 1]

    def options(self, depth: int) -> Form:
        if depth > MAX_DEPTH:
            raise self.fault(f"groups nested more than {MAX_DEPTH} deep")
        options: list[list[Form]] = [[]]
        while self.source[self.at : self.at + 1] not in ("", ")"):
            if self.take("|"):
                options.append([])
            else:
                options[-1].append(self.repeated(self.atom(depth)))
        return either([series(*items) for items in options])

    def repeated(self, item: Form) -> Form:
        count = self.match(_COUNT)
        if not count:
            return item
        if len(count[0]) > 24:
            raise self.fault("a repeat count that is too large")
        simple = {"*": ("0", ""), "+": ("1", ""), "?": ("0", "1")}
        low, high = simple.get(count[0]) or (count[3] or count[1] or "0", count[3] or count[2])
        if high and int(high) < int(low):
            raise self.fault(f"the backward repeat count {count[0]}")
        if not self.take("?") and self.take("+"):
            self.irregular = "a possessive repeat"
        return repeat(item, int(low), int(high) if high else None)

    def atom(self, depth: int) -> Form:
        if _COUNT.match(self.source, self.at):
            raise self.fault("nothing to repeat")
        character = self.next("")
        if character == "(":
            return self.group(depth)
        if character == "[":
            return Chars(self.bracket())
        if character == ".":
            breaks = "\n\r\u2028\u2029" if self.writing and not self.negated else "\n"
            return Chars(ALL if "s" in self.flags else charsets.inverse(charsets.of(breaks)))
        if character == "^":
            if "m" in self.flags:
                self.irregular = "'^' in multi-line mode"
            return Anchor("start")
        if character == "$":
            return either([Anchor("end"), Ahead(_NEWLINE)]) if "m" in self.flags else Anchor("end")
        if character != "\\":
            return Chars(self.cased(charsets.of(character)))
        letter = self.source[self.at : self.at + 1]
        if letter in _ANCHORS:
            self.at += 1
            return _ANCHORS[letter]
        if letter and letter in "123456789k":
            self.irregular = f"the backreference \\{self.next('')}"
            return Chars(ALL)
        escaped = self.escape()
        return Chars(self.cased(((escaped, escaped),)) if isinstance(escaped, int) else escaped)

    def group(self, depth: int) -> Form:
        flags, negated, look = self.flags, self.negated, ""
        if header := self.match(_GROUP):
            look, on, off, end = header.groups("")
            if unknown := set(on + off) - set("aimsu"):
                raise self.fault(f"the unsupported flag '{min(unknown)}'")
            self.flags = (flags | set(on)) - set(off)
            if end == ")":
                return EMPTY
        elif self.take("?>"):
            self.irregular = "an atomic group"
        elif self.take("?P="):
            self.irregular = "a backreference"
        elif self.take("?"):
            raise self.fault("an unsupported kind of group")
        if look.startswith("<"):
            self.irregular = "a lookbehind"
        self.negated ^= look == "!"
        form = self.options(depth + 1)
        if not self.take(")"):
            raise self.fault("an unclosed '('")
        self.flags, self.negated = flags, negated
        return Ahead(form, look == "!") if look else form

    def bracket(self) -> Ranges:
        negative = self.take("^")
        if negative and self.source.find("]", self.at + 1) < 0 and self.take("]"):
            return ALL  # JavaScript's [^]
        self.negated ^= negative
        ranges: list[tuple[int, int]] = []
        while not (ranges and self.take("]")):
            if posix := _POSIX.match(self.source, self.at):
                raise self.fault(f"the unsupported POSIX class {posix[0]}")
            low = high = self.member()
            if isinstance(low, int) and not self.source.startswith("-]", self.at) and self.take("-"):
                high = self.member()
            if isinstance(low, int) and isinstance(high, int):
                if high < low:
                    raise self.fault("a backward range")
                ranges.append((low, high))
            elif isinstance(high, tuple):
                ranges += high + (charsets.of(chr(low) + "-") if isinstance(low, int) else ())
        self.negated ^= negative
        members = self.cased(charsets.merged(ranges))
        return charsets.inverse(members) if negative else members

    def member(self) -> int | Ranges:
        character = self.next("an unclosed '['")
        return self.escape() if character == "\\" else ord(character)

    def escape(self) -> int | Ranges:
        if found := self.match(_POINT):
            if found[1]:
                return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
            if int(found[3], 16) > ALL[0][1]:
                raise self.fault("a code point outside Unicode")
            return int(found[3], 16)
        if found := self.match(_HEX):
            return int(found[0][1:], 16)
        if found := self.match(_OCTAL):
            return int(found[0], 8)
        if found := self.match(_PROPERTY):
            self.budget.spend(10_000)
            ranges = charsets.unicode_property(found[2] or found[3])
            return ranges if found[1] == "p" else charsets.inverse(ranges)
        letter = self.next("a lone backslash")
        if letter in "dwsDWS":
            only_ascii = "a" in self.flags or (self.writing and self.negated == letter.isupper())
            ranges = charsets.shorthand(letter.lower(), only_ascii=only_ascii)
            self.budget.spend(len(ranges))
            return ranges if letter.islower() else charsets.inverse(ranges)
        if letter in _CONTROLS:
            return _CONTROLS[letter]
        if letter.isascii() and letter.isalnum():
            raise self.fault(f"the unknown escape \\{letter}")
        return ord(letter)

    def cased(self, ranges: Ranges) -> Ranges:
        if "i" not in self.flags:
            return ranges
        self.budget.spend(300)
        return charsets.either_case(ranges)
