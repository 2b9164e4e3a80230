"""The grammars for vLLM: the same texts, in the shapes that xgrammar matches quickly."""

import re

import pytest

from llm_server.constraints import to_gbnf
from llm_server.constraints.forms import Rule
from llm_server.constraints.gbnf_reader import read_gbnf
from llm_server.constraints.limits import Budget
from llm_server.constraints.walker import Walker
from llm_server.generation import Constraint
from tests.constraints.drawing import allows, drawn, of_schema


def xgrammar_allows(constraint):
    budget = Budget(10**9)
    return Walker(Rule("root"), budget, read_gbnf(to_gbnf(constraint, xgrammar=True), budget)).matches


@pytest.mark.parametrize(
    "constraint",
    [
        of_schema({"type": "object"}),
        of_schema({"type": "array", "items": {"type": "string", "minLength": 2}, "minItems": 3}),
        Constraint("regex", r"\w+@.*"),
        Constraint("grammar", 'root ::= ("a" | "bc" | list){2,} "."\nlist ::= "(" root* ")"'),
    ],
)
def test_it_allows_the_same_texts(constraint):
    plain, quick = allows(constraint), xgrammar_allows(constraint)
    for text in drawn(constraint, 10):
        assert quick(text)
        assert all(quick(other) == plain(other) for other in (text[1:], text[:-1], text[:1] + text[2:]))


def test_free_string_is_a_class_followed_by_its_own_rule():
    grammar = to_gbnf(of_schema({"type": "string"}), xgrammar=True)
    assert re.search(r'^(\w+) ::= "" \| \[ -![^ ]+\] \1 \|', grammar, re.MULTILINE)


def test_bounded_string_is_a_counted_class_between_its_quotes():
    constraint = of_schema({"type": "string", "minLength": 2, "maxLength": 3})
    assert '"\\u0022" unescaped{2,3} "\\u0022"' in to_gbnf(constraint, xgrammar=True)
    texts = ['"a"', '"a你"', '"abc"', '"abcd"', '"a"b"', '"a\nb"']
    assert [*filter(xgrammar_allows(constraint), texts)] == ['"a你"', '"abc"']
