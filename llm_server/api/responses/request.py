"""The body of /v1/responses, as a Request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, get_args

from msgspec import Raw, Struct, structs
from msgspec.json import encode

from llm_server.api.fields.forms import ANY_OBJECT, json_constraint, one_constraint
from llm_server.api.fields.reading import Preference, Refused
from llm_server.api.fields.sampling import token_limit
from llm_server.api.openai.chat import Effort
from llm_server.api.openai.options import Alternatives, Options, request_of
from llm_server.api.paging import Metadata
from llm_server.api.responses.tools import DeclaredTools, ToolChoiceParam, ToolJson, toolset
from llm_server.errors import missing, unsupported
from llm_server.generation import Ignored, Message, Request

_EFFORTS = get_args(Effort)


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: Format | None = None
    verbosity: Any = None


class ResponseReasoning(Struct):
    effort: str | None = None
    summary: Any = None


class ResponseBody(Options, kw_only=True):
    input: str | tuple[Raw, ...] = ()  # an item may be of any type
    instructions: str = ""
    previous_response_id: str = ""
    store: bool | None = None
    background: bool = False
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None  # only echoed, since it limits the calls of hosted tools
    text: TextOptions | None = None
    reasoning: ResponseReasoning | None = None
    tools: tuple[ToolJson, ...] = ()
    tool_choice: ToolChoiceParam = "auto"
    parallel_tool_calls: bool = True
    include: tuple[str, ...] = ()
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Metadata | None = None

    bulk = ("input", "instructions")

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "messages": Refused("this route takes 'input'"),
        "conversation": Refused("use 'previous_response_id'"),
        "prompt": Refused("this server stores no prompt templates; use 'instructions'"),
        "context_management": Preference("long conversations are trimmed, and compacted only on request"),
        "service_tier": Preference("the account's tier sets the priority", ("auto", "default")),
        "prompt_cache_retention": Preference("a prompt stays cached while there is room", ("in_memory",)),
        "moderation": Refused("this server has no moderation model"),
    }

    @property
    def given_items(self) -> Sequence[Raw]:
        if isinstance(self.input, str):
            return [Raw(encode({"role": "user", "content": self.input}))]
        return self.input

    @property
    def format(self) -> Format:
        return (self.text and self.text.format) or Format()

    @property
    def effort(self) -> str:
        return (self.reasoning and self.reasoning.effort) or ""


def response_request(body: ResponseBody, messages: tuple[Message, ...], tools: DeclaredTools) -> Request:
    """`messages` are those of the whole conversation."""
    if body.n != 1:
        raise unsupported("n", "a response has one output")
    if not messages:
        raise missing("input")
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    request = request_of(
        body,
        [*tools.ignored, *_ignored_hints(body)],
        messages=messages,
        logprobs=body.top_logprobs if logprobs else None,
        toolset=toolset(tools.offered, body.tool_choice, body.parallel_tool_calls),
        reasoning_effort=body.effort if body.effort in _EFFORTS else "",
        keep_all=body.truncation == "disabled",
    )
    form, constraint = body.format, request.constraint
    if form.type == "json_schema" and form.schema is None:
        raise missing("text.format.schema")
    if form.type != "text":
        wanted = json_constraint(form.schema or ANY_OBJECT, body.guided_whitespace_pattern)
        constraint = one_constraint({"text.format": wanted, "structured_outputs": constraint})
    max_tokens = token_limit(max_output_tokens=body.max_output_tokens) or request.max_tokens
    return structs.replace(request, constraint=constraint, max_tokens=max_tokens)


def _ignored_hints(body: ResponseBody) -> Iterator[Ignored]:
    if body.text and body.text.verbosity not in (None, "medium"):
        yield Ignored("text.verbosity", "the models here have no such setting")
    if body.reasoning and body.reasoning.summary not in (None, "auto", "none"):
        yield Ignored("reasoning.summary", "reasoning comes back whole")
    if body.effort not in _EFFORTS:
        yield Ignored("reasoning.effort", f"it must be one of {', '.join(filter(None, _EFFORTS))}")
