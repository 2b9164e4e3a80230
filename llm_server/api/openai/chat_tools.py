"""A chat's tools, in today's form and as the older `functions`."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from llm_server.api.fields.forms import allowed_tools, toolset_of
from llm_server.errors import invalid, missing, unsupported
from llm_server.generation import Ignored, Tool, Toolset


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str | None = None
    function: Function | None = None

    @property
    def why_left_out(self) -> str:
        if not self.type or self.type == "function":
            return ""
        return f"the only type of tool here is 'function', not {self.type[:40]!r}"


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


ToolChoice = Literal["auto", "none", "required", "any"] | ChatToolChoice
FunctionChoice = Literal["auto", "none"] | Function


def tools_left_out(given: Sequence[ChatTool]) -> list[Ignored]:
    return [Ignored(f"tools[{index}]", why) for index, each in enumerate(given) if (why := each.why_left_out)]


def chat_toolset(
    given: Sequence[ChatTool], functions: Sequence[Function], choice: ToolChoice, parallel: bool
) -> Toolset | None:
    tools = [_tool(each, f"tools[{index}]") for index, each in enumerate(given) if not each.why_left_out]
    if functions:
        names = {tool.name for tool in tools}
        tools += [_tool_of(each) for each in functions if each.name not in names]
    if isinstance(choice, str):
        return toolset_of(tools, "required" if choice == "any" else choice, parallel=parallel)
    if not choice.allowed_tools:
        return toolset_of(tools, "required", _tool(choice, "tool_choice").name, parallel)
    param = "tool_choice.allowed_tools.tools"
    names = {_tool(each, param).name for each in choice.allowed_tools.tools if not each.why_left_out}
    return toolset_of(allowed_tools(tools, names), choice.allowed_tools.mode, parallel=parallel)


def functions_toolset(functions: Sequence[Function], choice: FunctionChoice) -> Toolset | None:
    """A reply in the older form has room for only one call."""
    tools = [_tool_of(each) for each in functions]
    if isinstance(choice, str):
        return toolset_of(tools, choice, parallel=False, param="functions")
    if all(tool.name != choice.name for tool in tools):
        problem = f"'function_call' names {choice.name[:140]!r}, which is not among the functions."
        raise invalid(problem, "function_call")
    return toolset_of(tools, "required", choice.name, parallel=False, param="functions")


def as_tool_choice(choice: FunctionChoice) -> ToolChoice:
    return choice if isinstance(choice, str) else ChatToolChoice(function=choice)


def _tool(given: ChatTool, param: str) -> Tool:
    if given.why_left_out:
        raise unsupported(param, given.why_left_out)
    if not given.function:
        raise missing(f"{param}.function")
    return _tool_of(given.function)


def _tool_of(function: Function) -> Tool:
    return Tool(function.name, function.description or "", function.parameters or {}, bool(function.strict))
