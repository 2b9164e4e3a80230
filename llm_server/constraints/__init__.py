"""Constraints on a reply: checked before queueing, translated for the engine, verified afterwards."""

from llm_server.constraints.toolsets import check_toolset, tool_constraint
from llm_server.constraints.translation import check_constraint, to_gbnf, to_regex, to_schema
from llm_server.constraints.verification import verify, verify_arguments

__all__ = [
    "check_constraint",
    "check_toolset",
    "to_gbnf",
    "to_regex",
    "to_schema",
    "tool_constraint",
    "verify",
    "verify_arguments",
]
