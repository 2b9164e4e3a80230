"""Constraints on a reply: checked before queueing, translated for the engine, verified afterwards."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from llm_server.constraints.automata import add_pattern
from llm_server.constraints.envelope import answer_kind, arguments_schema, envelope
from llm_server.constraints.forms import EMPTY, Exactly, Rule, Rules, either
from llm_server.constraints.gbnf_reader import read_gbnf
from llm_server.constraints.gbnf_writer import write_gbnf
from llm_server.constraints.json_rules import SPACE, schema_rules
from llm_server.constraints.limits import MAX_SOURCE, MAX_STEPS, Budget, Recent, TooComplex, Unsupported
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.schema import Schema, is_recursive, read_schema
from llm_server.constraints.soundness import check_ambiguity, check_progress, without_dead_ends
from llm_server.constraints.validation import Checker
from llm_server.constraints.walker import Walker
from llm_server.errors import GatewayError, invalid, unsupported
from llm_server.generation import Constraint, Tool, Toolset

_NOUNS = {"regex": "pattern", "choice": "list of choices", "json": "JSON schema", "grammar": "grammar"}
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_TOO_COMPLEX = "it is too complex; use smaller repeat counts, fewer alternatives or less nesting"
_STEPS_PER_CHARACTER = 100  # a longer reply may take longer to check

_grammars: Recent[str] = Recent(len)
_schemas: Recent[Schema] = Recent(lambda _: 0, capacity=1_500_000)
_envelopes: Recent[Constraint] = Recent(lambda constraint: len(constraint.source))
_toolsets: Recent[None] = Recent(lambda _: 0)


def check_constraint(constraint: Constraint, param: str) -> None:
    """Raises a 400 that names the part which could not be guaranteed."""
    with _refusing(param):
        _grammar(constraint)


def check_toolset(toolset: Toolset, param: str) -> None:
    """Raises a 400 for tools that no model could call. It holds for native and described tools alike."""
    key = msgspec.json.encode((toolset.tools, toolset.named))
    with _refusing(param):
        _toolsets.get(key, len(key), lambda: _check_tools(toolset, param, len(key)))


def tool_constraint(toolset: Toolset, otherwise: Constraint | None) -> Constraint:
    """Holds a reply to calls of these tools or, if the choice is the model's, to an answer of that form."""

    def make() -> Constraint:
        constraint = envelope(toolset, otherwise, Budget())
        _grammar(constraint)
        return constraint

    key = msgspec.json.encode((toolset, otherwise))
    with _refusing("tools"):
        return _envelopes.get(key, len(key), make)


def to_gbnf(constraint: Constraint) -> str:
    with _refusing("response_format"):
        return _grammar(constraint)


def to_regex(constraint: Constraint) -> str | None:
    if constraint.kind == "choice":
        # Not re.escape: other engines' regex libraries refuse some of its escapes.
        return "|".join([re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text) for text in _choices(constraint)])
    return constraint.source if constraint.kind == "regex" else None


def to_schema(constraint: Constraint) -> dict[str, Any] | None:
    """The schema in draft 2020-12, with only the keywords that restrict a value. Do not change it."""
    with _refusing("response_format"):
        return _schema(constraint) if constraint.kind == "json" else None


def verify(constraint: Constraint, text: str) -> None:
    """Raises a 502 unless the text is known to satisfy the constraint."""
    noun = _NOUNS[constraint.kind]
    with _checking(text, noun) as budget:
        fault = _fault(constraint, text, budget)
    if fault is not None:
        raise GatewayError(502, "constraint_violated", f"The model's reply does not fit the {noun}{fault}.")


def verify_arguments(tool: Tool, arguments: str) -> None:
    """Raises a 502 unless a call's arguments are known to fit its tool's schema."""
    with _checking(arguments, "tool's schema") as budget:
        fault = _json_fault(arguments_schema(tool, budget), arguments.strip() or "{}", budget)
    if fault is not None:
        message = f"The model's call of the strict tool '{tool.name}' does not fit its schema{fault}."
        raise GatewayError(502, "invalid_tool_call", message)


@contextmanager
def _checking(text: str, noun: str) -> Iterator[Budget]:
    try:
        yield Budget(MAX_STEPS + _STEPS_PER_CHARACTER * len(text))
    except (TooComplex, RecursionError):
        message = f"The reply could not be checked against the {noun} in time."
        raise GatewayError(502, "constraint_unchecked", message) from None


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, TooComplex, RecursionError) as error:
        raise unsupported(param, _why(error)) from None


def _why(error: Exception) -> str:
    return str(error).encode(errors="replace").decode() if isinstance(error, Unsupported) else _TOO_COMPLEX


def _check_tools(toolset: Toolset, param: str, size: int) -> None:
    if size > MAX_SOURCE:
        raise invalid(f"The tools may take at most {MAX_SOURCE:,} bytes together.", param)
    names: set[str] = set()
    budget = Budget()
    for tool in toolset.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise invalid(
                f"The tool name {tool.name[:140]!r} must be 1 to 128 letters, digits or _-.:/", param
            )
        if tool.name in names:
            raise invalid(f"Two tools are named '{tool.name}'.", param)
        names.add(tool.name)
        try:
            arguments_schema(tool, budget)
        except (Unsupported, TooComplex, RecursionError) as error:
            raise Unsupported(f"in the tool '{tool.name}', {_why(error)}") from None
    if toolset.named and toolset.named not in names:
        raise invalid(
            f"'tool_choice' names {toolset.named[:140]!r}, which is not among the tools.", "tool_choice"
        )


def _decoded(constraint: Constraint) -> Any:
    try:
        return msgspec.json.decode(constraint.source)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Unsupported(f"the {_NOUNS[constraint.kind]} is not JSON ({error})") from None


def _choices(constraint: Constraint) -> list[str]:
    choices = _decoded(constraint)
    if not (isinstance(choices, list) and choices and all(isinstance(text, str) for text in choices)):
        raise Unsupported("the choices must be a list of one or more strings")
    return choices


def _schema(constraint: Constraint) -> Schema:
    def make() -> Schema:
        return read_schema(_decoded(constraint), Budget(), lenient=answer_kind(constraint) is not None)

    return _schemas.get(constraint.source, len(constraint.source), make)


def _grammar(constraint: Constraint) -> str:
    return _grammars.get(constraint, len(constraint.source), lambda: _translate(constraint))


def _translate(constraint: Constraint) -> str:
    noun, budget = _NOUNS[constraint.kind], Budget(MAX_STEPS + 2 * len(constraint.source))
    if len(constraint.source) > MAX_SOURCE:
        raise Unsupported(f"a {noun} may have at most {MAX_SOURCE:,} characters")
    rules: Rules = {}
    if constraint.kind == "regex":
        root = add_pattern(rules, read_pattern(constraint.source, budget, writing=True), budget)
        rules = {**rules, "root": root} if rules else {}
    elif constraint.kind == "choice":
        choices = _choices(constraint)
        budget.spend(2 * len(choices))
        rules = {"root": either(map(Exactly, choices))}
    else:
        if constraint.kind == "grammar":
            rules = read_gbnf(constraint.source, budget)
        else:
            lenient = answer_kind(constraint) is not None
            rules = schema_rules(_schema(constraint), constraint.whitespace, budget, lenient=lenient)
        check_progress(rules, budget)
        rules = without_dead_ends(rules, budget)
        if "root" in rules and constraint.kind == "grammar":
            check_ambiguity(rules)
        elif "root" in rules and is_recursive(_schema(constraint)):
            check_ambiguity({**rules, SPACE: EMPTY})  # whitespace would only distract the search
    if "root" not in rules:
        raise Unsupported(f"no reply can satisfy the {noun}")
    return write_gbnf(rules, budget)


def _fault(constraint: Constraint, text: str, budget: Budget) -> str | None:
    if constraint.kind == "json":
        return _json_fault(_schema(constraint), text, budget)
    if constraint.kind == "choice":
        fits = text in _choices(constraint)
    elif constraint.kind == "regex":
        fits = Walker(read_pattern(constraint.source, budget, writing=False), budget).matches(text)
    else:
        fits = Walker(Rule("root"), budget, read_gbnf(constraint.source, budget)).matches(text)
    return None if fits else ""


def _json_fault(schema: Schema, text: str, budget: Budget) -> str | None:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return ": it is not JSON"
    fault = Checker(schema, budget).fault(schema, value)
    return fault and f": it breaks {fault}"
