"""The tools that a request declares, in `tools` or in its items. Each that the client runs is a function."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_server.api.body import validation_error
from llm_server.api.fields.forms import allowed_tools, toolset_of
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.api.responses.builtin_tools import BUILTIN_TOOLS, is_run_by_client
from llm_server.errors import GatewayError, invalid, missing, unsupported
from llm_server.generation import Ignored, Tool, Toolset

ToolJson = dict[str, Any]  # a tool as the client sent it, or as the response object echoes it

CUSTOM_FIELD = "input"  # a custom tool takes free text, which the model writes as this one argument
TOOL_LISTS = ("additional_tools", "tool_search_output")  # the types of the items that declare tools
MAX_ITEM_TOOLS = 1000  # declared by all of a conversation's items together

_NAMED = ("function", "custom", "namespace")


class ToolParam(Struct):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, str] | None = None
    tools: tuple[ToolJson, ...] | None = None


class ResponseToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: tuple[dict[str, str], ...] | None = None


ToolChoiceParam = Literal["auto", "none", "required"] | ResponseToolChoice


class DeclaredTools:
    """`offered` are the tools that the model gets, and `ignored` names the others."""

    def __init__(self, given: Sequence[ToolJson]) -> None:
        self.ignored: list[Ignored] = []
        self.offered = self._described(given, "tools")
        self._item_tools: list[object] = []

    def noting(self, items: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Pass a conversation's items through. At their end, the tools that they declare are offered too."""
        for item in items:
            if item["type"] in TOOL_LISTS and isinstance(item.get("tools"), list):
                self._item_tools += item["tools"]
            yield item
        if self._item_tools:
            self._offer_item_tools()

    def _offer_item_tools(self) -> None:
        """Where two have one name, `tools` comes first, and then the latest item."""
        declared = self._item_tools[-MAX_ITEM_TOOLS:]
        if len(declared) < len(self._item_tools):
            self.ignored.append(Ignored("input.tools", f"items may declare {MAX_ITEM_TOOLS} tools at most"))
        names = {name for name, _, _ in callable_tools(self.offered)}
        added = []
        for given in reversed(declared):
            try:
                for tool in self._described([given], "input.tools", indexed=False):
                    toolset([tool], "auto", True)  # raises for one that no model could call
                    new = [each for name, _, each in callable_tools([tool]) if name not in names]
                    names.update(name for name, _, _ in callable_tools([tool]))
                    if new:
                        added.append(tool | {"tools": new} if "tools" in tool else tool)
            except GatewayError as error:  # it is history, so it must not block the conversation
                self.ignored.append(Ignored("input.tools", error.message.removesuffix(".")))
        self.offered += reversed(added)

    def _described(self, tools: Sequence[object], under: str, indexed: bool = True) -> list[ToolJson]:
        described = []
        for index, tool in enumerate_yielding(tools):
            param = f"{under}[{index}]" if indexed else under
            if not isinstance(tool, dict):
                raise invalid(f"'{param}' must be an object.", param)
            if is_run_by_client(tool):
                described.append(_builtin(_typed(tool, param)))
            elif tool.get("type", "function") in _NAMED:
                described.append(self._named(_typed(tool, param), param))
            else:
                self.ignored.append(Ignored(param, _hosted(str(tool["type"]))))
        return described

    def _named(self, tool: ToolParam, param: str) -> ToolJson:
        if not tool.name:
            hint = "Here it stands beside 'type', and not under 'function' as in chat completions."
            message = f"'{param}.name' is required. {hint}"
            raise invalid(message, f"{param}.name", "missing_required_parameter")
        fields: ToolJson = {"type": tool.type, "name": tool.name, "description": tool.description or ""}
        if tool.type == "function":
            return fields | {"parameters": tool.parameters, "strict": tool.strict}
        if tool.type == "custom":
            return fields | {"format": tool.format or {"type": "text"}}
        if any(each.get("type") == "namespace" for each in tool.tools or ()):
            raise invalid(f"'{param}' is a namespace, so it cannot hold another.", param)
        return fields | {"tools": self._described(tool.tools or (), f"{param}.tools")}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def callable_tools(tools: Sequence[ToolJson]) -> Iterator[tuple[str, str, ToolJson]]:
    """Each tool's name as the model knows it, its namespace, and the tool."""
    for tool in tools:
        namespace = tool["name"] if "tools" in tool else ""
        for each in tool.get("tools", [tool]):
            yield flat_name(namespace, each["name"]) if "name" in each else each["type"], namespace, each


def toolset(given: Sequence[ToolJson], choice: ToolChoiceParam, parallel: bool) -> Toolset | None:
    tools = [_function(name, tool) for name, _, tool in callable_tools(given)]
    if isinstance(choice, str):
        return toolset_of(tools, choice, parallel=parallel)
    if choice.type in ("function", "custom"):
        if not choice.name:
            raise missing("tool_choice.name")
        return toolset_of(tools, "required", choice.name, parallel)
    offered = {tool["type"] for tool in given} & BUILTIN_TOOLS.keys()
    if choice.type in offered:
        return toolset_of(tools, "required", choice.type, parallel)
    if choice.type != "allowed_tools":
        raise unsupported("tool_choice", _hosted(choice.type))
    names = set()
    for each in choice.tools or ():  # a hosted tool among them is left out, as it is from `tools`
        if (kind := each.get("type", "function")) in _NAMED or kind in offered:
            names.add(kind if kind in offered else each.get("name", ""))
    return toolset_of(allowed_tools(tools, names), choice.mode or "auto", parallel=parallel)


def _typed(tool: ToolJson, param: str) -> ToolParam:
    try:
        return msgspec.convert(tool, ToolParam, strict=False)
    except msgspec.ValidationError as error:
        raise validation_error(error, param) from None


def _builtin(tool: ToolParam) -> ToolJson:
    if tool.type != "tool_search":
        return {"type": tool.type}
    own = {"description": tool.description, "parameters": tool.parameters}
    return {"type": tool.type, "execution": "client"} | own


def _function(name: str, tool: ToolJson) -> Tool:
    if tool["type"] == "function":
        return Tool(name, tool["description"], tool["parameters"] or {}, bool(tool["strict"]))
    if builtin := BUILTIN_TOOLS.get(tool["type"]):
        description = tool.get("description") or builtin.description
        return Tool(name, description, tool.get("parameters") or builtin.parameters, builtin.strict)
    description = tool["description"]
    if grammar := tool["format"].get("definition"):
        description += f"\nIts input follows this {tool['format'].get('syntax', '')} grammar:\n{grammar}"
    properties = {CUSTOM_FIELD: {"type": "string"}}
    schema = {"properties": properties, "required": [CUSTOM_FIELD], "additionalProperties": False}
    return Tool(name, description, {"type": "object"} | schema)


def _hosted(kind: str) -> str:
    return f"this server has no {kind[:60]!r} tool, only the tools that a client declares and runs"
