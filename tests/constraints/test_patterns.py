import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.constraints import check_constraint, to_regex, verify
from llm_server.errors import GatewayError
from llm_server.generation import Constraint
from tests.constraints.drawing import allows, drawn

ATOMS = st.sampled_from(["a", "b", "1", " ", ".", "[ab]", "[^a]", r"\d", r"\W", r"[^\s1]", "(?i:A)"])
ANCHORS = st.sampled_from(["^", "$", r"\b"])
COUNTS = st.sampled_from(["*", "+", "?", "{2}", "{0,2}", "{1,}", "+?", "{,1}"])
PATTERNS = st.recursive(
    ATOMS | ATOMS | ANCHORS,
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, COUNTS),
        st.builds("(?{}{}){}".format, st.sampled_from("=!"), inner, inner),
    ),
    max_leaves=7,
)
SHORT_TEXTS = ["".join(text) for size in range(5) for text in itertools.product("ab1 ", repeat=size)]


def passes(constraint, text):
    try:
        verify(constraint, text)
    except GatewayError:
        return False
    return True


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(PATTERNS)
@pytest.mark.slow
def test_grammar_and_check_agree_with_python_on_every_short_text(pattern):
    constraint = Constraint("regex", pattern)
    matching = {text for text in SHORT_TEXTS if re.fullmatch(pattern, text)}
    assert all(passes(constraint, text) == (text in matching) for text in SHORT_TEXTS[:21])
    try:
        check_constraint(constraint, "regex")
    except GatewayError as error:
        assert "no reply can satisfy" in error.message and not matching
    else:
        assert set(filter(allows(constraint), SHORT_TEXTS)) == matching
        assert all(re.fullmatch(pattern, text) for text in drawn(constraint, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"[\u4e00-\u9fa5]{2}。", "你好。", "ab。"),
        (r'"[\]\\^-]+"', '"]\\^-"', '"a"'),
        (r"[]a]{x}", "]{x}", "]x"),
        (r"[\w-.]+", "a-.", "a/"),
        (r"(?<year>\d{4})\p{Lu}\P{L}", "2026É!", "2026é!"),
        (r"\ud83d\ude00\u{1F600}\x41", "😀😀A", "😀A"),
        (r"(?i)straße|да", "ДА", "нет"),
        (r"(?s).[^]", "\n\n", "\n"),
        (r"(?=.*\d)(?=.*[A-Z])\w{4,8}", "abC1", "abc1"),
        (r"[ab]*a[ab]{20}", "a" * 21, "b" * 21),
        (r".{0,200}foo.{0,200}", "a foo b", "a fo b"),
        (r"(\w+ ?){1,100}", "two words", " "),
        (r"[a-z]{2500,3000}", "a" * 3000, "a" * 3001),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_pattern_is_held(pattern, good, bad):
    constraint = Constraint("regex", pattern)
    allowed = allows(constraint)
    assert allowed(good) and passes(constraint, good)
    assert not allowed(bad) and not passes(constraint, bad)


def test_shorthand_classes_write_only_what_every_dialect_accepts():
    for pattern in (r"\w\d\s", r"\W\D\S", r"[^\w][^\D][^\s]"):
        for text in drawn(Constraint("regex", pattern), 100):
            assert re.fullmatch(pattern, text) and re.fullmatch(pattern, text, re.ASCII)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("(a", "unclosed '('"),
        ("a)", "unmatched ')'"),
        ("[a", "unclosed '['"),
        ("*a", "nothing to repeat"),
        ("a{3,1}", "{3,1}"),
        ("[z-a]", "backward range"),
        (r"(a)\1", r"backreference \1"),
        ("(?<=a)b", "lookbehind"),
        ("(?>a)", "atomic"),
        ("a*+", "possessive"),
        (r"\q", r"\q"),
        (r"\p{Nonsense}", "Nonsense"),
        ("(?x)a", "flag 'x'"),
        ("[[:alpha:]]", "[:alpha:]"),
        ("a^b", "no reply can satisfy"),
        (r"\x00", "no reply can satisfy"),
    ],
)
def test_unsupported_pattern_is_refused_by_name(pattern, named):
    with pytest.raises(GatewayError) as caught:
        check_constraint(Constraint("regex", pattern), "guided_regex")
    assert (caught.value.status, caught.value.param) == (400, "guided_regex")
    assert named in caught.value.message


def test_choices_are_literal_text():
    choices = ["C++", "a.b", "C", 'say "hi"\n', "中文", "[x]|\\", ""]
    constraint = Constraint("choice", json.dumps(choices))
    assert set(drawn(constraint, 200)) == set(choices)
    assert all(re.fullmatch(to_regex(constraint), text) and passes(constraint, text) for text in choices)
    assert not re.fullmatch(to_regex(constraint), "axb") and not passes(constraint, "axb")


@pytest.mark.parametrize("source", ["[]", "[1]", '"a"', "[", '["\\u0000"]'])
def test_choices_that_cannot_be_written_are_refused(source):
    with pytest.raises(GatewayError) as caught:
        check_constraint(Constraint("choice", source), "choice")
    assert caught.value.status == 400
