"""A chat completion's request."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from llm_server import template_kwargs
from llm_server.api.fields.content import ContentReader
from llm_server.api.fields.reading import Preference, Refused
from llm_server.api.openai.chat_tools import (
    ChatTool,
    Function,
    FunctionChoice,
    ToolChoice,
    as_tool_choice,
    chat_toolset,
    functions_toolset,
    tools_left_out,
)
from llm_server.api.openai.messages import ChatMessage, messages_of
from llm_server.api.openai.options import Alternatives, Options, request_of
from llm_server.errors import invalid
from llm_server.generation import Ignored, Message, Request, Toolset
from llm_server.sampling import Effort as Effort

_TEXT_ONLY = "the models here write only text"
_TEMPLATE = "the chat template is the operator's; to write the prompt yourself, use /v1/completions"


class ChatReasoning(Struct):
    effort: Effort | None = None
    enabled: bool | None = None


class ChatBody(Options, kw_only=True):
    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: tuple[ChatTool, ...] = ()
    tool_choice: ToolChoice = "auto"
    functions: tuple[Function, ...] = ()
    function_call: FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | Literal["default", "auto"] = ""
    reasoning: ChatReasoning | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    bulk = ("messages",)

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "audio": Refused(_TEXT_ONLY),
        "modalities": Refused(_TEXT_ONLY, (["text"],)),
        "web_search_options": Preference("this server has no web search"),
        "moderation": Refused("this server has no moderation model"),
        "verbosity": Preference("ask for a shorter or longer answer in a message", ("medium",)),
        "chat_template": Preference(_TEMPLATE),
        "documents": Refused("put them in a message or in a document cache"),
        "echo": Refused("only /v1/completions repeats its prompt"),
    }

    @property
    def legacy(self) -> bool:
        """Whether a call comes back in the older form, as `function_call`."""
        return bool(self.functions) and not self.tools


def chat_request(body: ChatBody, account: str) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise invalid("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    messages, ignored = messages_of(body.messages, ContentReader(account)), tools_left_out(body.tools)
    kwargs = _template_kwargs(body.chat_template_kwargs, ignored) if body.chat_template_kwargs else {}
    continues = _continues(body, messages, ignored)
    return request_of(
        body,
        ignored,
        messages=messages,
        logprobs=body.top_logprobs if body.logprobs else None,
        toolset=_toolset(body),
        reasoning_effort=_effort(body, kwargs.get("enable_thinking")),
        template_kwargs=kwargs or None,
        continues=continues,
    )


def _toolset(body: ChatBody) -> Toolset | None:
    if not body.tools and body.tool_choice == "auto":
        return functions_toolset(body.functions, body.function_call)
    choice = as_tool_choice(body.function_call) if body.tool_choice == "auto" else body.tool_choice
    return chat_toolset(body.tools, body.functions, choice, body.parallel_tool_calls and not body.legacy)


def _continues(body: ChatBody, messages: Sequence[Message], ignored: list[Ignored]) -> bool:
    if body.add_generation_prompt and not body.continue_final_message:
        return False
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        return True
    param = "continue_final_message" if body.continue_final_message else "add_generation_prompt"
    ignored.append(Ignored(param, "only a last message with the assistant's text can be continued"))
    return False


def _template_kwargs(given: dict[str, Any], ignored: list[Ignored]) -> dict[str, Any]:
    if (size := len(msgspec.json.encode(given))) > template_kwargs.MAX_BYTES:
        problem = f"'chat_template_kwargs' takes {size} bytes, and the limit is {template_kwargs.MAX_BYTES}."
        raise invalid(problem, "chat_template_kwargs")
    passed = {}
    for name, value in given.items():
        if value is None:
            continue
        if why := template_kwargs.why_withheld(name, value):
            ignored.append(Ignored(f"chat_template_kwargs.{name[:100]}", why))
        else:
            passed[name] = value
    return passed


def _effort(body: ChatBody, template_switch: object) -> str:
    if not isinstance(template_switch, bool | None):
        param = "chat_template_kwargs.enable_thinking"
        raise invalid(f"'{param}' must be true or false.", param)
    reasoning = body.reasoning or ChatReasoning()
    switches = (template_switch, body.enable_thinking, reasoning.enabled)
    if False in switches:
        return "none"
    effort = "" if body.reasoning_effort in ("default", "auto") else body.reasoning_effort
    return effort or reasoning.effort or ("medium" if True in switches else "")
