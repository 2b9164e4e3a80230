import pytest

from llm_server.constraints import check_constraint, verify
from llm_server.errors import GatewayError
from llm_server.generation import Constraint
from tests.constraints.drawing import allows

SUMS = 'root ::= term (("+" | "-") term)*\nterm ::= [0-9]+ | "(" root ")"  # nested\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (SUMS, "1+(2-3)", "1+(2"),
        ("\ufeff" + SUMS.replace("\n", "\r\n"), "(1)", ""),
        ('root ::=\n  "a" my_rule\n  | "b"\nmy_rule ::= [^\\]a-c\\-#]', "ad", "a#"),
        (r'root ::= "\x41\u4e2d\n\"" . [a-]', 'A中\n"😀-', "A"),
        ('root ::= ("a" | "bc"){ 2, 2500 }', "a" * 2500, "a" * 2501),
        ('root ::= "a" | "b" never\nnever ::= "c" never', "a", "bc"),
        ('root ::= "(" root ")" | ""', "(" * 1500 + ")" * 1500, "(()"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_grammar_is_held(source, good, bad):
    constraint = Constraint("grammar", source)
    allowed = allows(constraint)
    assert allowed(good) and not allowed(bad)
    verify(constraint, good)
    with pytest.raises(GatewayError, match="does not fit the grammar"):
        verify(constraint, bad)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("", "no rule named 'root'"),
        ('start ::= "a"', "no rule named 'root'"),
        ("root ::= missing", "'missing'"),
        ('root ::= "a"\nroot ::= "b"', "line 2 of the grammar has a second definition"),
        ('root ::= "a', "not GBNF"),
        ('root ::= ("a"', "unclosed '('"),
        ('root ::= "a")', "')'"),
        ('root: "a"', "'root'"),
        (r"root ::= [\d]", r"\d"),
        ("root ::= []", "empty set"),
        ('root ::= * "a"', "nothing to repeat"),
        ('root ::= "a"{3,1}', "{3,1}"),
        ('root ::= "a"{99999999999}', "repeat count"),
        ('root ::= "\\x00"', "U+0000"),
        ('%llguidance {}\nstart: "a"', "%llguidance"),
        ("root ::= <[1000]>", "token reference"),
        ('root ::= root "a" | "b"', "'root' is left-recursive"),
        ('root ::= space sum\nsum ::= space root | "b"\nspace ::= " "?', "left-recursive"),
        ('root ::= ("a"?)*', "can be empty"),
        ('root ::= "a" root', "no reply can satisfy"),
        ('root ::= "a" root "b" | "a" root "c" | "d"', "begin alike"),
    ],
)
def test_grammar_that_the_engine_would_drop_or_stall_on_is_refused_by_name(source, named):
    with pytest.raises(GatewayError) as caught:
        check_constraint(Constraint("grammar", source), "grammar")
    assert caught.value.status == 400
    assert named in caught.value.message
