"""Translates a constraint into GBNF, a regex or a schema. Only one with a sound grammar is accepted."""

import re
from typing import Any

import msgspec

from llm_server.constraints.automata import add_pattern
from llm_server.constraints.envelope import answer_kind
from llm_server.constraints.forms import EMPTY, Exactly, Rules, either
from llm_server.constraints.gbnf_reader import read_gbnf
from llm_server.constraints.gbnf_writer import write_gbnf
from llm_server.constraints.json_rules import SPACE, schema_rules
from llm_server.constraints.limits import MAX_SOURCE, MAX_STEPS, Budget, Recent, Unsupported
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.refusals import refusing
from llm_server.constraints.schema import Schema, is_recursive, read_schema
from llm_server.constraints.soundness import check_ambiguity, check_progress, without_dead_ends
from llm_server.generation import Constraint

NOUNS = {"regex": "pattern", "choice": "list of choices", "json": "JSON schema", "grammar": "grammar"}

_grammars: Recent[str] = Recent(len)
_schemas: Recent[Schema] = Recent(lambda _: 0, capacity=1_500_000)


def check_constraint(constraint: Constraint, param: str) -> None:
    """Raises a 400 that names the part which could not be guaranteed."""
    with refusing(param):
        grammar_of(constraint)


def to_gbnf(constraint: Constraint, *, xgrammar: bool = False) -> str:
    """With `xgrammar`, in the shapes that this library of vLLM's matches quickly."""
    with refusing("response_format"):
        return grammar_of(constraint, xgrammar=xgrammar)


def to_regex(constraint: Constraint) -> str | None:
    if constraint.kind == "choice":
        # Not re.escape: other engines' regex libraries refuse some of its escapes.
        return "|".join([re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text) for text in choices_of(constraint)])
    return constraint.source if constraint.kind == "regex" else None


def to_schema(constraint: Constraint) -> Schema | None:
    """The schema in draft 2020-12, with only the keywords that restrict a value. Do not change it."""
    with refusing("response_format"):
        return schema_of(constraint) if constraint.kind == "json" else None


def choices_of(constraint: Constraint) -> list[str]:
    choices = _decoded(constraint)
    if not (isinstance(choices, list) and choices and all(isinstance(text, str) for text in choices)):
        raise Unsupported("the choices must be a list of one or more strings")
    return choices


def schema_of(constraint: Constraint) -> Schema:
    def make() -> Schema:
        return read_schema(_decoded(constraint), Budget(), lenient=answer_kind(constraint) is not None)

    return _schemas.get(constraint.source, len(constraint.source), make)


def grammar_of(constraint: Constraint, *, xgrammar: bool = False) -> str:
    if len(constraint.source) > MAX_SOURCE:  # before the cache, where so large a key would evict all others
        raise Unsupported(f"a {NOUNS[constraint.kind]} may have at most {MAX_SOURCE:,} characters")
    return _grammars.get(
        (constraint, xgrammar), len(constraint.source), lambda: _translate(constraint, xgrammar)
    )


def _decoded(constraint: Constraint) -> Any:
    try:
        return msgspec.json.decode(constraint.source)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Unsupported(f"the {NOUNS[constraint.kind]} is not JSON ({error})") from None


def _translate(constraint: Constraint, xgrammar: bool) -> str:
    noun, budget = NOUNS[constraint.kind], Budget(MAX_STEPS + 2 * len(constraint.source))
    rules: Rules = {}
    if constraint.kind == "regex":
        root = add_pattern(rules, read_pattern(constraint.source, budget, writing=True), budget)
        rules = {**rules, "root": root} if rules else {}
    elif constraint.kind == "choice":
        choices = choices_of(constraint)
        budget.spend(2 * len(choices))
        rules = {"root": either(map(Exactly, choices))}
    else:
        if constraint.kind == "grammar":
            rules = read_gbnf(constraint.source, budget)
        else:
            lenient = answer_kind(constraint) is not None
            rules = schema_rules(schema_of(constraint), constraint.whitespace, budget, lenient=lenient)
        check_progress(rules, budget)
        rules = without_dead_ends(rules, budget)
        if "root" in rules and constraint.kind == "grammar":
            check_ambiguity(rules)
        elif "root" in rules and is_recursive(schema_of(constraint)):
            check_ambiguity({**rules, SPACE: EMPTY})  # whitespace would only distract the search
    if "root" not in rules:
        raise Unsupported(f"no reply can satisfy the {noun}")
    return write_gbnf(rules, budget, xgrammar=xgrammar)
