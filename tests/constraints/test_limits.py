"""Each input here would take hours or gigabytes if it were followed blindly, so ending at all is the test."""

import json
import subprocess
import sys

import pytest

from llm_server.constraints import check_constraint, check_toolset, to_gbnf, tool_constraint, verify
from llm_server.constraints.limits import Budget, Recent
from llm_server.errors import GatewayError
from llm_server.generation import Constraint, Tool, Toolset
from tests.constraints.drawing import allows, of_schema


def doubling(keyword, last):
    levels = {f"a{n}": {keyword: [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/a0", "$defs": {**levels, "a40": last}}


def branch(sign):
    return {
        "properties": {"n": {"type": "number"}, "s": {}, "left": {"$ref": "#"}, "sign": {"const": sign}},
        "required": ["left", "sign"],
    }


REFUSED = {
    "nested counts": (Constraint("regex", "((a{1000}){1000}){1000}"), "repeat counts"),
    "deep groups": (Constraint("regex", "(" * 5000 + ")" * 5000), "nested more than 64"),
    "long pattern": (Constraint("regex", "a" * 60_000), "50,000"),
    "long schema": (of_schema({"enum": list(range(200_000))}), "1,000,000"),
    "deep schema": (Constraint("json", '{"items":' * 100 + "{}" + "}" * 100), "nested more than 64"),
    "deep value": (Constraint("json", '{"const":' + "[" * 50_000 + "]" * 50_000 + "}"), "too complex"),
    "doubling options": (
        of_schema({"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 5}]}] * 40}),
        "too complex",
    ),
    "doubling readings": (of_schema({"anyOf": [branch("+"), branch("-"), {"type": "null"}]}), "begin alike"),
    "doubling rules": (
        Constraint(
            "grammar",
            "root ::= a0\n"
            + "".join(f'a{n} ::= a{n + 1} "x" | a{n + 1}\n' for n in range(40))
            + 'a40 ::= "a"',
        ),
        "100,000 ways",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.slow
def test_constraint_past_a_limit_is_refused(name):
    constraint, named = REFUSED[name]
    with pytest.raises(GatewayError) as caught:
        check_constraint(constraint, "field")
    assert caught.value.status == 400 and named in caught.value.message


@pytest.mark.parametrize(
    ("constraint", "reply"),
    [
        (Constraint("regex", "(a+)+b"), "a" * 100_000),
        (of_schema({"pattern": "^(a|a)*b$"}), json.dumps("a" * 100_000)),
        (
            of_schema({"patternProperties": {"^(a+)+b$": {}}, "additionalProperties": False}),
            f'{{"{"a" * 99}":1}}',
        ),
        (of_schema({"uniqueItems": True}), json.dumps([{"a": n % 20_000} for n in range(20_001)])),
        (
            of_schema(
                {
                    "$schema": "https://json-schema.org/draft/2020-12/schema",
                    "items": {"$ref": "#"},
                    "pattern": "^(a+)+b$",
                }
            ),
            json.dumps(["a" * 99]),
        ),
    ],
    ids=["regex", "pattern", "property name", "unique items", "pattern behind $schema"],
)
def test_wrong_reply_is_found_without_backtracking(constraint, reply):
    with pytest.raises(GatewayError) as caught:
        verify(constraint, reply)
    assert caught.value.code == "constraint_violated"


@pytest.mark.slow
def test_check_that_cannot_end_is_an_error_and_not_a_pass():
    with pytest.raises(GatewayError) as caught:
        verify(of_schema(doubling("allOf", {"type": "null"})), "null")
    assert (caught.value.status, caught.value.code) == (502, "constraint_unchecked")


@pytest.mark.parametrize("pattern", [r"^(a|a)*\1b", r"((a{1000}){1000}){1000}\1"])
def test_tool_pattern_that_needs_backtracking_is_given_up_on(pattern):
    tool = Tool("f", parameters={"properties": {"a": {"type": "string", "pattern": pattern}}})
    reply = json.dumps({"tool_calls": [{"name": "f", "arguments": {"a": "a" * 60 + "cb"}}]})
    with pytest.raises(GatewayError) as caught:
        verify(tool_constraint(Toolset((tool,)), None), reply)
    assert caught.value.code == "constraint_unchecked"


def test_large_enum_shares_the_starts_of_its_values():
    constraint = of_schema({"enum": [f"product-{n}" for n in range(10_000)]})
    assert to_gbnf(constraint).count("product") == 1
    assert allows(constraint)('"product-9999"')


@pytest.mark.slow
def test_many_tools_are_taken_and_translated_once():
    def tool(n):
        properties = {f"text{k}": {"type": "string", "description": "Some words. " * 9} for k in range(6)}
        properties |= {"count": {"type": "integer", "minimum": 1, "maximum": 100}, "more": {"$ref": "#"}}
        return Tool(f"tool_{n}", parameters={"type": "object", "properties": properties})

    toolset = Toolset(tuple(map(tool, range(128))))
    check_toolset(toolset, "tools")
    constraint = tool_constraint(toolset, None)
    assert allows(constraint)('{"tool_calls": [{"name": "tool_127", "arguments": {"count": 7}}]}')
    assert tool_constraint(Toolset(tuple(map(tool, range(128)))), None) is constraint


def test_cache_forgets_the_least_recently_used():
    recent, made = Recent(len, capacity=3500), []
    for key in "abacab":
        recent.get(key, 1, lambda key=key: made.append(key) or key * 1000)
    assert made == ["a", "b", "c", "b"]


def test_refusal_is_remembered_and_names_the_field_of_each_request(monkeypatch):
    pattern = Constraint("regex", "((b{1000}){1000}){1000}")
    toolset = Toolset((Tool("f", parameters={"$ref": "elsewhere.json"}),))
    for param in ("first", "second"):
        with pytest.raises(GatewayError, match=f"'{param}'.*repeat counts"):
            check_constraint(pattern, param)
        with pytest.raises(GatewayError, match=f"'{param}'.*in the tool 'f'"):
            check_toolset(toolset, param)
        monkeypatch.setattr(Budget, "spend", None)  # any more work would now fail


@pytest.mark.slow
def test_long_translation_lets_other_greenlets_run_and_loads_no_validator():
    program = """
from gevent import monkey, sleep, spawn
monkey.patch_all()
import sys
from llm_server.constraints import to_gbnf
from llm_server.generation import Constraint
job, turns = spawn(to_gbnf, Constraint("json", '{"pattern": "^[a-z]{2000}$"}')), 0
while not job.ready():
    sleep(1e-6)
    turns += 1
print(job.successful(), turns > 10, "jsonschema" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True True False\n"


@pytest.mark.slow
def test_many_long_translations_take_one_turn_between_two_of_the_other_greenlets():
    program = """
from gevent import monkey, sleep, spawn
monkey.patch_all()
from llm_server.constraints.limits import Budget
turns = []
def work():
    budget = Budget()
    for _ in range(5):
        budget.spend(2001)
        turns.append(1)
jobs, most = [spawn(work) for _ in range(20)], 0
while not all(job.ready() for job in jobs):
    before = len(turns)
    sleep(1e-6)
    most = max(most, len(turns) - before)
print(len(turns), most < 10)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "100 True\n"
