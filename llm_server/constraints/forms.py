"""The syntax tree that regexes, JSON schemas and grammars are all parsed into."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from llm_server.constraints.charsets import ALL, Ranges


class Form(Struct, frozen=True, cache_hash=True):
    """A node of the tree. It stands for the set of texts that it matches."""


class Chars(Form, frozen=True):
    ranges: Ranges


class Exactly(Form, frozen=True):
    text: str


class Series(Form, frozen=True):
    items: tuple[Form, ...]


class Either(Form, frozen=True):
    items: tuple[Form, ...]


class Repeat(Form, frozen=True):
    item: Form
    low: int = 0
    high: int | None = None


class Rule(Form, frozen=True):
    name: str


class Ahead(Form, frozen=True):
    item: Form
    negative: bool = False


class Anchor(Form, frozen=True):
    at: Literal["start", "end", "boundary", "inside"]


Rules = dict[str, Form]  # one is named "root"

EMPTY = Exactly("")
NOTHING = Either(())
ANYTHING = Repeat(Chars(ALL))


def series(*items: Form | str) -> Form:
    forms = [Exactly(item) if isinstance(item, str) else item for item in items]
    forms = [form for form in forms if form != EMPTY]
    if NOTHING in forms:
        return NOTHING
    return Series(tuple(forms)) if len(forms) > 1 else forms[0] if forms else EMPTY


def either(items: Iterable[Form]) -> Form:
    forms = tuple([form for form in dict.fromkeys(items) if form != NOTHING])
    return forms[0] if len(forms) == 1 else Either(forms)


def repeat(item: Form, low: int, high: int | None) -> Form:
    if high is not None and high < low:
        return NOTHING
    if high == 0 or item == EMPTY:
        return EMPTY
    if item == NOTHING:
        return NOTHING if low else EMPTY
    return item if low == high == 1 else Repeat(item, low, high)


def whole(form: Form) -> Form:
    """A lookahead that requires all the rest of the text to match `form`."""
    return Ahead(series(form, Anchor("end")))


def parts(form: Form) -> Iterator[Form]:
    """The form and all that is inside it, not following rules."""
    todo = [form]
    while todo:
        form = todo.pop()
        yield form
        if isinstance(form, Series | Either):
            todo += form.items
        elif isinstance(form, Repeat | Ahead):
            todo.append(form.item)
