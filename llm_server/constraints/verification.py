"""Checks a whole reply against its constraint, since an engine may have ignored it."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from llm_server.constraints.envelope import arguments_schema
from llm_server.constraints.forms import Rule
from llm_server.constraints.gbnf_reader import read_gbnf
from llm_server.constraints.limits import MAX_STEPS, Budget, TooComplex
from llm_server.constraints.patterns import read_pattern
from llm_server.constraints.schema import Schema
from llm_server.constraints.translation import NOUNS, choices_of, schema_of
from llm_server.constraints.validation import Checker
from llm_server.constraints.walker import Walker
from llm_server.errors import GatewayError
from llm_server.generation import Constraint, Tool

_STEPS_PER_CHARACTER = 100  # a longer reply may take longer to check


def verify(constraint: Constraint, text: str) -> None:
    """Raises a 502 unless the text is known to satisfy the constraint."""
    noun = NOUNS[constraint.kind]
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


def _fault(constraint: Constraint, text: str, budget: Budget) -> str | None:
    if constraint.kind == "json":
        return _json_fault(schema_of(constraint), text, budget)
    if constraint.kind == "choice":
        fits = text in choices_of(constraint)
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
