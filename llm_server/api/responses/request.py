"""A request for a response, and the settings that the response repeats."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct, structs

from llm_server.api.fields.forms import ANY_OBJECT, json_form, one_constraint
from llm_server.api.fields.reading import Refused
from llm_server.api.fields.sampling import token_limit
from llm_server.api.openai.chat import Effort
from llm_server.api.openai.options import Alternatives, Options, request_of
from llm_server.api.paging import Metadata
from llm_server.api.responses.items import GivenItem, Item, messages_of
from llm_server.api.responses.tools import Choice, Described, GivenTool, ToolChoice, toolset
from llm_server.errors import missing, unsupported
from llm_server.generation import Request

Record = dict[str, Any]  # a response without its output


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: Format | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None


class ResponseBody(Options, kw_only=True):
    input: str | tuple[GivenItem, ...] = ()
    instructions: str = ""
    previous_response_id: str = ""
    store: bool | None = None
    background: bool = False
    max_output_tokens: int | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: tuple[GivenTool, ...] = ()
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    include: tuple[str, ...] = ()
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Metadata | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "messages": Refused("this route takes 'input'"),
        "conversation": Refused("use 'previous_response_id'"),
        "prompt": Refused("this server stores no prompt templates; use 'instructions'"),
        "context_management": Refused("long conversations are trimmed, never compacted"),
        "moderation": Refused("this server has no moderation model"),
    }

    @property
    def given_items(self) -> Sequence[GivenItem]:
        return [GivenItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def format(self) -> Format:
        return (self.text and self.text.format) or Format()

    @property
    def effort(self) -> str:
        return (self.reasoning and self.reasoning.effort) or ""


def response_request(body: ResponseBody, items: Sequence[Item], tools: Sequence[Described]) -> Request:
    """`items` are those of the whole conversation."""
    if body.n != 1:
        raise unsupported("n", "a response has one output")
    messages = messages_of(items, body.instructions)
    if not messages:
        raise missing("input")
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    request = request_of(
        body,
        messages=messages,
        logprobs=body.top_logprobs if logprobs else None,
        toolset=toolset(tools, body.tool_choice, body.parallel_tool_calls),
        reasoning_effort=body.effort,
        keep_all=body.truncation == "disabled",
    )
    form, constraint = body.format, request.constraint
    if form.type == "json_schema" and form.schema is None:
        raise missing("text.format.schema")
    if form.type != "text":
        wanted = json_form(form.schema or ANY_OBJECT, body.guided_whitespace_pattern)
        constraint = one_constraint({"text.format": wanted, "structured_outputs": constraint})
    max_tokens = token_limit(max_output_tokens=body.max_output_tokens) or request.max_tokens
    return structs.replace(request, constraint=constraint, max_tokens=max_tokens)


def record_of(body: ResponseBody, id: str, request: Request, tools: list[Described], stored: bool) -> Record:
    form, choice = body.format, body.tool_choice
    if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
        choice = ToolChoice(choice.type, mode=choice.mode or "auto", tools=choice.tools or ())
    named = structs.replace(form, name=form.name or "output")
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "background": body.background,
        "store": stored,
        "previous_response_id": body.previous_response_id or None,
        "instructions": body.instructions or None,
        "max_output_tokens": request.max_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_logprobs": body.top_logprobs,
        "text": {"format": named if form.type == "json_schema" else {"type": form.type}},
        "reasoning": {"effort": body.effort or None, "summary": None},
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "truncation": body.truncation,
        "metadata": body.metadata or {},
        "user": body.user or None,
        "safety_identifier": body.safety_identifier or None,
        "prompt_cache_key": body.prompt_cache_key or None,
        "service_tier": "default",
    } | unfinished("queued")


def unfinished(status: str) -> Record:
    return {"status": status, "completed_at": None, "error": None, "incomplete_details": None, "usage": None}
