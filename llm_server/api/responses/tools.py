"""Function tools, and the two kinds that become functions: custom tools and namespaces."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from llm_server.api.fields.forms import allowed_tools, toolset_of
from llm_server.errors import invalid, missing, unsupported
from llm_server.generation import Tool, Toolset

Described = dict[str, Any]  # a tool as a response repeats it

CUSTOM_FIELD = "input"  # a custom tool takes free text, which the model writes as this one argument


class GivenTool(Struct):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, str] | None = None
    tools: tuple["GivenTool", ...] | None = None


class ToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: tuple[dict[str, str], ...] | None = None


Choice = Literal["auto", "none", "required"] | ToolChoice


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def described(tools: Sequence[GivenTool], under: str = "tools") -> list[Described]:
    return [_described(tool, f"{under}[{index}]") for index, tool in enumerate(tools)]


def callable_tools(tools: Sequence[Described]) -> Iterator[tuple[str, str, Described]]:
    """Each tool's name as the model knows it, its namespace, and the tool."""
    for tool in tools:
        namespace = tool["name"] if "tools" in tool else ""
        for each in tool.get("tools", [tool]):
            yield flat_name(namespace, each["name"]), namespace, each


def toolset(given: Sequence[Described], choice: Choice, parallel: bool) -> Toolset | None:
    tools = [_function(name, tool) for name, _, tool in callable_tools(given)]
    if isinstance(choice, str):
        return toolset_of(tools, choice, parallel=parallel)
    if choice.type in ("function", "custom"):
        if not choice.name:
            raise missing("tool_choice.name")
        return toolset_of(tools, "required", choice.name, parallel)
    if choice.type != "allowed_tools":
        raise unsupported("tool_choice", _hosted(choice.type))
    names = {each.get("name", "") for each in choice.tools or ()}
    return toolset_of(allowed_tools(tools, names), choice.mode or "auto", parallel=parallel)


def _described(tool: GivenTool, param: str) -> Described:
    if tool.type not in ("function", "custom", "namespace"):
        raise unsupported(param, _hosted(tool.type))
    if not tool.name:
        hint = "Here it stands beside 'type', and not under 'function' as in chat completions."
        raise invalid(f"'{param}.name' is required. {hint}", f"{param}.name", "missing_required_parameter")
    fields: Described = {"type": tool.type, "name": tool.name, "description": tool.description or ""}
    if tool.type == "function":
        return fields | {"parameters": tool.parameters, "strict": tool.strict}
    if tool.type == "custom":
        return fields | {"format": tool.format or {"type": "text"}}
    if any(each.type == "namespace" for each in tool.tools or ()):
        raise invalid(f"'{param}' is a namespace, so it cannot hold another.", param)
    return fields | {"tools": described(tool.tools or (), f"{param}.tools")}


def _function(name: str, tool: Described) -> Tool:
    if tool["type"] == "function":
        return Tool(name, tool["description"], tool["parameters"] or {}, bool(tool["strict"]))
    description = tool["description"]
    if grammar := tool["format"].get("definition"):
        description += f"\nIts input follows this {tool['format'].get('syntax', '')} grammar:\n{grammar}"
    properties = {CUSTOM_FIELD: {"type": "string"}}
    schema = {"properties": properties, "required": [CUSTOM_FIELD], "additionalProperties": False}
    return Tool(name, description, {"type": "object"} | schema)


def _hosted(kind: str) -> str:
    return f"this server has no {kind[:60]!r} tool, only the 'function' and 'custom' tools that a client runs"
