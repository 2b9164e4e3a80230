"""A chat completion's request."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from llm_server.api.fields.forms import allowed_tools, toolset_of
from llm_server.api.fields.reading import Refused
from llm_server.api.openai.messages import ChatMessage, messages_of
from llm_server.api.openai.options import Alternatives, Options, request_of
from llm_server.errors import invalid, missing, unsupported
from llm_server.generation import Request, Tool, Toolset

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", ""]

_TEXT_ONLY = "the models here write only text"
_TEMPLATE = "the chat template is the operator's; to write the prompt yourself, use /v1/completions"


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str | None = None
    function: Function | None = None


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None
    enabled: bool | None = None


class ChatBody(Options, kw_only=True):
    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: tuple[ChatTool, ...] = ()
    tool_choice: Literal["auto", "none", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort = ""
    reasoning: ReasoningOptions | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "functions": Refused("use 'tools'"),
        "function_call": Refused("use 'tools' and 'tool_choice'", ("none", "auto")),
        "audio": Refused(_TEXT_ONLY),
        "modalities": Refused(_TEXT_ONLY, (["text"],)),
        "web_search_options": Refused("this server has no web search"),
        "moderation": Refused("this server has no moderation model"),
        "verbosity": Refused("ask for a shorter or longer answer in a message", ("medium",)),
        "chat_template": Refused(_TEMPLATE),
        "add_generation_prompt": Refused(_TEMPLATE, (True,)),
        "continue_final_message": Refused(_TEMPLATE),
        "documents": Refused("put them in a message or in a document cache"),
        "echo": Refused("only /v1/completions repeats its prompt"),
    }


def chat_request(body: ChatBody) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise invalid("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    return request_of(
        body,
        messages=messages_of(body.messages),
        logprobs=body.top_logprobs if body.logprobs else None,
        toolset=_toolset(body),
        reasoning_effort=_effort(body),
    )


def _toolset(body: ChatBody) -> Toolset | None:
    tools = [_tool(each, f"tools[{index}]") for index, each in enumerate(body.tools)]
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return toolset_of(tools, "required" if choice == "any" else choice, parallel=parallel)
    if not choice.allowed_tools:
        return toolset_of(tools, "required", _tool(choice, "tool_choice").name, parallel)
    names = {_tool(each, "tool_choice.allowed_tools.tools").name for each in choice.allowed_tools.tools}
    return toolset_of(allowed_tools(tools, names), choice.allowed_tools.mode, parallel=parallel)


def _tool(given: ChatTool, param: str) -> Tool:
    if given.type and given.type != "function":
        raise unsupported(param, f"the only type of tool here is 'function', not {given.type[:40]!r}")
    if not (function := given.function):
        raise missing(f"{param}.function")
    return Tool(function.name, function.description or "", function.parameters or {}, bool(function.strict))


def _effort(body: ChatBody) -> str:
    template = {key: value for key, value in (body.chat_template_kwargs or {}).items() if value is not None}
    reasoning = body.reasoning or ReasoningOptions()
    switches = (template.pop("enable_thinking", None), body.enable_thinking, reasoning.enabled)
    if template:
        raise unsupported(
            f"chat_template_kwargs.{min(template)[:100]}", "only 'enable_thinking' is passed on"
        )
    if not isinstance(switches[0], bool | None):
        param = "chat_template_kwargs.enable_thinking"
        raise invalid(f"'{param}' must be true or false.", param)
    if False in switches:
        return "none"
    return body.reasoning_effort or reasoning.effort or ("medium" if True in switches else "")
