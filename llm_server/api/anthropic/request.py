"""The body of /v1/messages and of count_tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct

from llm_server.api.anthropic.blocks import Content, MessageParam, marks_cache, messages_of, system_messages
from llm_server.api.fields.content import ContentReader
from llm_server.api.fields.forms import ANY_OBJECT, json_constraint, one_constraint, toolset_of
from llm_server.api.fields.reading import Preference, Refused
from llm_server.api.fields.sampling import SamplerFields, sampling_of, stops_of, token_limit
from llm_server.errors import missing, unsupported
from llm_server.generation import Constraint, Ignored, Request, Tool, Toolset

_HOSTED = "this server runs no tools of its own"


class ToolEntry(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: dict[str, Any] | None = None

    @property
    def why_left_out(self) -> str:
        """Anthropic's own tools come with no schema, so no other model can be told how to call them."""
        return (
            f"{_HOSTED}, and does not know {self.type[:60]!r}" if self.type and self.type != "custom" else ""
        )


class MessagesToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"] = "json_schema"
    schema: dict[str, Any] | None = None


class OutputConfig(Struct, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max", ""] | None = None
    format: OutputFormat | None = None


class Metadata(Struct, frozen=True):
    user_id: str | None = None


class MessagesBody(SamplerFields, kw_only=True):
    messages: list[MessageParam]
    model: str = ""
    system: Content = ""
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: str | list[str | None] = ""
    tools: tuple[ToolEntry, ...] = ()
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    metadata: Metadata = Metadata()
    cache_control: dict[str, Any] | None = None
    document_cache: str = ""

    bulk = ("messages", "system")

    refused: ClassVar[Mapping[str, Refused]] = {
        **SamplerFields.refused,
        "mcp_servers": Preference(_HOSTED),
        "container": Preference(_HOSTED),
    }

    @property
    def warms_only(self) -> bool:
        """Whether the request only warms the prompt cache, and wants no reply."""
        return self.max_tokens == 0 and not self.stream


def messages_request(body: MessagesBody, account: str) -> Request:
    constraints = {
        "output_config.format": _output_constraint(body.output_config.format),
        "output_format": _output_constraint(body.output_format),
    }
    reader = ContentReader(account)
    messages = (*system_messages(body.system, reader), *messages_of(body.messages, reader))
    return Request(
        body.model,
        messages=messages,
        continues=bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls,
        max_tokens=1 if body.warms_only else token_limit(max_tokens=body.max_tokens),
        stop=stops_of(body.stop_sequences, "stop_sequences"),
        sampling=sampling_of(body),
        constraint=one_constraint(constraints),
        toolset=_toolset(body),
        reasoning_effort=_effort(body),
        user=body.metadata.user_id or "",
        prompt_cache_key="cache_control" if _asks_to_cache(body) else "",
        document_cache=body.document_cache,
        ignored=(*body.ignored, *_tools_left_out(body)),
    )


def _output_constraint(given: OutputFormat | None) -> Constraint | None:
    return json_constraint(given.schema or ANY_OBJECT) if given else None


def _tools_left_out(body: MessagesBody) -> list[Ignored]:
    return [
        Ignored(f"tools[{index}]", why)
        for index, entry in enumerate(body.tools)
        if (why := entry.why_left_out)
    ]


def _toolset(body: MessagesBody) -> Toolset | None:
    tools, choice = [], body.tool_choice
    for index, entry in enumerate(body.tools):
        if not entry.why_left_out:
            tools.append(
                Tool(entry.name, entry.description or "", entry.input_schema or {}, bool(entry.strict))
            )
        elif choice.type == "tool" and choice.name == entry.name:
            raise unsupported(f"tools[{index}]", f"'tool_choice' demands it, but {entry.why_left_out}")
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "auto" or choice.type == "none":
        return toolset_of(tools, choice.type, parallel=parallel)
    if choice.type == "any":
        return toolset_of(tools, "required", parallel=parallel)
    if not choice.name:
        raise missing("tool_choice.name")
    return toolset_of(tools, "required", choice.name, parallel)


def _effort(body: MessagesBody) -> str:
    """Map a thinking budget to an effort level, since engines take no budget."""
    if body.thinking.type == "disabled":
        return "none"
    budget = body.thinking.budget_tokens or 4096
    return body.output_config.effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")


def _asks_to_cache(body: MessagesBody) -> bool:
    return (
        bool(body.cache_control)
        or marks_cache(body.system)
        or any(tool.cache_control for tool in body.tools)
        or any(marks_cache(turn.content) for turn in body.messages)
    )
