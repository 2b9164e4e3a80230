"""The tools whose shape OpenAI defines and that the client runs. The model is offered each as a function."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

Json = dict[str, Any]


class BuiltinTool(Struct, frozen=True):
    """A tool of the type T is called by a `T_call` item, and the model knows it by the name T."""

    description: str
    parameters: Json
    field: str  # of the call item, which holds the arguments
    fill: Callable[[Json], Json]  # makes that field valid, whichever of the arguments are missing
    strict: bool = True
    constants: Json = {}  # the call item's other fields
    unfinished: str = "incomplete"  # the status of a call that was cut off

    def call_fields(self, arguments: str) -> Json:
        """The fields of a call item. Arguments that were cut off give an empty call."""
        try:
            given = msgspec.json.decode(arguments, type=Json)
        except msgspec.DecodeError:
            given = {}
        return self.constants | {self.field: self.fill(given)}


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _patch_operation(given: Json) -> Json:
    operation = {"type": "update_file", "path": "", "diff": ""} | given
    if operation["type"] == "delete_file":
        del operation["diff"]
    return operation


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}

BUILTIN_TOOLS: Mapping[str, BuiltinTool] = {
    "tool_search": BuiltinTool(
        "Search for more tools. Those that are found can then be called.",
        _object(["query"], query=_STRING),
        "arguments",
        dict,
        strict=False,  # the client gives its own schema
        constants={"execution": "client"},
    ),
    "local_shell": BuiltinTool(
        "Run a program on the user's machine. 'command' is the program and its arguments.",
        _object(["command"], command=_STRINGS, working_directory=_STRING, timeout_ms=_INTEGER),
        "action",
        lambda given: {"type": "exec", "command": [], "env": {}} | given,
    ),
    "shell": BuiltinTool(
        "Run shell commands on the user's machine, in order.",
        _object(["commands"], commands=_STRINGS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
        "action",
        lambda given: {"commands": [], "timeout_ms": None, "max_output_length": None} | given,
        constants={"environment": None},
    ),
    "apply_patch": BuiltinTool(
        "Create, update or delete one file. To create it, 'diff' has each of its lines after a '+'. "
        "To update it, 'diff' has hunks: a line '@@', then lines that start with ' ' (context), "
        "'-' (removed) or '+' (added).",
        _object(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_STRING,
            diff=_STRING,
        ),
        "operation",
        _patch_operation,
        unfinished="in_progress",  # the API has no other status for it
    ),
}

BUILTIN_CALLS = {f"{name}_call": tool for name, tool in BUILTIN_TOOLS.items()}


def is_run_by_client(tool: Json) -> bool:
    """Whether a declared tool is one of these. Two of the types also have a form that the server runs."""
    kind, environment = tool.get("type"), tool.get("environment")
    if kind == "tool_search":
        return tool.get("execution") == "client"
    if kind == "shell" and isinstance(environment, dict):
        return environment.get("type") == "local"
    return isinstance(kind, str) and kind in BUILTIN_TOOLS
