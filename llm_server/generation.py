"""The types that all layers share: what a client asks for, what an engine is sent, and what comes back."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field, structs

from llm_server.config import ModelTask
from llm_server.sampling import Sampling as Sampling

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
CUT_SHORT = ("length", "content_filter")  # such a reply need not keep to its constraint
Prompt = str | tuple[int, ...]
Echo = Literal["", "first", "only"]  # whether the engine repeats a raw prompt, and then writes on
Task = Literal["generate", "embed", "rerank", "transcribe"]
MODEL_TASKS: dict[Task, ModelTask] = {  # what a model must be able to do for a request's task
    "generate": "chat",
    "embed": "embedding",
    "rerank": "rerank",
    "transcribe": "transcription",
}


class Value(Struct, frozen=True, omit_defaults=True):
    """Defaults are left out of the encoding, so a new field changes no existing cache key."""


# What a dialect asks for.


class Image(Value, frozen=True):
    url: str  # always a data: URL


class ToolCall(Value, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text


class Message(Value, frozen=True):
    role: Role
    parts: tuple[str | Image, ...] = ()  # adjacent texts are joined, and none is empty
    name: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""

    @classmethod
    def of(cls, role: Role, text: str) -> "Message":
        return cls(role, (text,) if text else ())

    @property
    def text(self) -> str:
        return "".join([part for part in self.parts if isinstance(part, str)])


class Tool(Value, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # a JSON schema
    strict: bool = False  # a call whose arguments break the schema is an error


class Toolset(Value, frozen=True):
    tools: tuple[Tool, ...]
    choice: Literal["auto", "none", "required"] = "auto"
    named: str = ""  # with "required": the one tool that must be called
    parallel: bool = True


class Constraint(Value, frozen=True):
    """A regex, list of choices, JSON schema or grammar that the output must match.

    `source` is text so that the order of a schema's properties, which shapes the output, is part of
    the cache key: the pattern, a JSON array of the choices, the schema as JSON, or GBNF.
    """

    kind: Literal["regex", "choice", "json", "grammar"]
    source: str
    whitespace: str | None = None  # with "json": a regex for the space between JSON tokens


class Infill(Value, frozen=True):
    """The text around a gap that the model is to fill. A raw prompt beside it starts the middle."""

    prefix: str = ""
    suffix: str = ""
    files: tuple[tuple[str, str], ...] = ()  # the names and texts of others, as context

    @property
    def texts(self) -> list[str]:
        return [*[text for file in self.files for text in file], self.prefix, self.suffix]


class Ignored(Value, frozen=True):
    """A preference that is left out. Under strict_fields the request is refused instead, with `why`."""

    param: str  # its place in the body, such as "top_a" or "tools[1]"
    why: str


class Audio(Value, frozen=True):
    """A recording, and how to transcribe it. Its bytes stay in files_dir."""

    sha256: str
    size: int
    suffix: str  # of the client's file name, by which some engines choose their decoder
    seconds: float  # an estimate, for as long as no engine has told
    fields: tuple[tuple[str, str], ...]  # of the engine's form


class Request(Value, frozen=True):
    """A request, whichever API it came by. It has `messages`, `audio` or `prompts`.

    `prompts` are raw prompts, texts to embed, or documents to rank against `query`.
    """

    model: str
    messages: tuple[Message, ...] = ()
    prompts: tuple[Prompt, ...] = ()
    task: Task = "generate"
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    logprobs: int | None = None  # how many alternatives to give; 0 gives only the chosen token's
    constraint: Constraint | None = None
    toolset: Toolset | None = None
    reasoning_effort: str = ""  # "none" switches thinking off
    template_kwargs: dict[str, Any] | None = None  # further variables of the chat template
    continues: bool = False  # prefill: a last assistant message starts the reply, in any prompt format
    infill: Infill | None = None
    echo: Echo = ""
    keep_all: bool = False  # refuse it rather than trim it
    user: str = ""
    prompt_cache_key: str = ""
    document_cache: str = ""
    ignored: tuple[Ignored, ...] = ()  # what the dialect has left out
    query: str = ""
    max_document_tokens: int | None = None  # cut documents to this, and to the context; else refuse long ones
    audio: Audio | None = None
    audio_file: str = ""  # its name in files_dir


# What an engine is sent.


class Call(Value, frozen=True):
    """One call of an engine: `messages` go to its chat route, else `prompt` goes to its raw route."""

    messages: tuple[Message, ...] = ()
    prompt: Prompt = ""
    infill: Infill | None = None  # only where the engine places the tokens itself
    echo: Echo = ""
    max_tokens: int | None = None  # None: until the model stops or the context is full
    stop: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    logprobs: int | None = None
    constraint: Constraint | None = None
    toolset: Toolset | None = None  # only where the engine's template has tools
    reasoning_effort: str = ""
    template_kwargs: dict[str, Any] | None = None
    continues: bool = False  # the client has asked that the last message be continued
    resumes: bool = False  # it ends with the model's own reply so far, and the prompt must be as it was
    documents: tuple[str, ...] = ()  # to rank against the work's `query`


class Escapes(Value, frozen=True):
    """What escaping put into a prompt, and so what is taken out of its reply."""

    openers: str = ""  # a zero-width space was added after these characters
    stand_ins: dict[str, str] = field(default_factory=dict)  # each with the character that it replaced


class Work(Value, frozen=True):
    """Everything that determines a reply, and so the content of its cache key.

    Each call is run `n` times; the i-th run of call c is choice c * n + i. What the calls have in
    common is held once, by the first: the others have only `prompt`, `max_tokens` and `documents`.
    """

    calls: tuple[Call, ...]
    task: Task = "generate"
    n: int = 1
    stop: tuple[str, ...] = ()  # the caller's stop strings; a call's are those that its engine may apply
    instruct: bool = False  # the prompt is in the instruct format, so role markers end the reply
    described_tools: Toolset | None = None  # described in the prompt, so calls are read from the text
    escapes: Escapes | None = None
    keeps_think_tags: bool = False  # a <think> block that opens a chat reply stays text
    query: str = ""
    audio: Audio | None = None

    def whole_call(self, number: int) -> Call:
        """A call as its engine is to get it."""
        first, call = self.calls[0], self.calls[number]
        if not number:
            return first
        return structs.replace(
            first, prompt=call.prompt, max_tokens=call.max_tokens, documents=call.documents
        )


class Prefix(Struct, frozen=True, array_like=True):
    """Identifies a prefix of a prompt by a hash, without holding its text."""

    digest: str  # 16 hex digits, chained over the scope, the model and all that comes before the cut
    tokens: int  # an estimate
    length: int  # in the first call: messages (-1 inside one), or a raw prompt's characters or token ids


class Placement(Struct, frozen=True):
    """The engine slot in which a call runs, and whether it may reuse that slot's KV cache."""

    slot: int = 0
    reuse: bool = True  # False: the slot holds another scope's prompt
    salt: str = ""  # for engines that partition their own prefix cache by a salt


class EngineInfo(Value, frozen=True):
    """What an engine said of itself, overlaid with what the operator configured."""

    kind: str
    slots: int
    context: int  # of one slot
    fingerprint: str  # changes with the weights, as far as the engine shows them
    model: str = ""  # its name upstream
    has_template: bool = False
    has_tools: bool = False
    has_images: bool = False
    thinks_before_grammar: bool = False  # llama.cpp: its template thinks, so grammars must leave room for it
    embeds: bool = False
    infills: bool = False  # it has a route that puts the fill-in-the-middle tokens around the texts
    tasks: tuple[ModelTask, ...] = ()  # what it serves, its main task first; empty if it does not tell
    counts: bool = False  # it can count a prompt's tokens
    stops_at_context: bool = False  # it accepts a max_tokens that goes past the context
    saves_state: bool = False
    state_format: str = ""  # changes when saved states can no longer be restored
    template_tokens: int = 0  # the most that its template adds to a short conversation by itself
    control_tokens: tuple[str, ...] = ()
    api_prefix: str = "/v1"  # OpenAI-compatible: empty if the URL is the whole base of the API
    refused_fields: tuple[str, ...] = ()  # learnt from its refusals; only web processes have them


# What comes back. Events cross Redis as short JSON arrays.


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    token: str
    logprob: float
    utf8: tuple[int, ...] = ()
    top: tuple["Logprob", ...] = ()


class Usage(Struct, frozen=True, array_like=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # the part of the prompt that the engine did not read again


class Tagged(Struct, frozen=True, array_like=True, gc=False):
    pass


class Text(Tagged, frozen=True, tag="t"):
    text: str
    choice: int = 0
    logprobs: tuple[Logprob, ...] = ()


class Reasoning(Tagged, frozen=True, tag="r"):
    text: str
    choice: int = 0


class ToolCallPart(Tagged, frozen=True, tag="c"):
    """A piece of the call numbered `index`. Only its first piece has the id and name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""
    choice: int = 0


class Embedding(Tagged, frozen=True, tag="v"):
    vector: bytes  # little-endian float32
    choice: int = 0


class Scores(Tagged, frozen=True, tag="s"):
    scores: tuple[float, ...]  # of one call's documents, in their order
    choice: int = 0


class Finish(Tagged, frozen=True, tag="f"):
    reason: FinishReason
    stop: str = ""  # the caller's stop string that ended it, where that is known
    choice: int = 0


class Done(Tagged, frozen=True, tag="d"):
    """The last event of a whole reply. One that lacks it was cut off."""

    usage: Usage


Event = Text | Reasoning | ToolCallPart | Embedding | Scores | Finish | Done
_EVENT_BYTES = 64  # allowed for an event or a logprob, beside its text


class Choice(Struct):
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    vector: bytes = b""
    scores: tuple[float, ...] = ()
    finish: FinishReason = "stop"
    stop: str = ""


class Result(Struct):
    choices: list[Choice]
    usage: Usage


def approximate_bytes(event: Event) -> int:
    """About what an event takes as JSON, found without encoding it."""
    if type(event) is Text and not event.logprobs:
        return _EVENT_BYTES + len(event.text)
    if isinstance(event, Text):
        return len(event.text) + _EVENT_BYTES * sum([1 + len(each.top) for each in event.logprobs])
    if isinstance(event, Reasoning):
        return _EVENT_BYTES + len(event.text)
    if isinstance(event, ToolCallPart):
        return _EVENT_BYTES + len(event.arguments)
    if isinstance(event, Scores):
        return _EVENT_BYTES + 20 * len(event.scores)
    return _EVENT_BYTES + (len(event.vector) * 4 // 3 if isinstance(event, Embedding) else 0)


def compact(events: Iterable[Event]) -> list[Event]:
    """The same reply in fewer events: each run of pieces that continue one another becomes one."""
    runs: list[list[Any]] = []
    last: object = None
    for event in events:
        kind: object = None
        if isinstance(event, Text | Reasoning):
            kind = (type(event), event.choice)
        elif isinstance(event, ToolCallPart):
            kind = (event.index, event.choice)
        if kind is not None and kind == last:
            runs[-1].append(event)
        else:
            runs.append([event])
        last = kind
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[Any]) -> Event:
    first = run[0]
    if isinstance(first, ToolCallPart):
        arguments = "".join([part.arguments for part in run])
        return ToolCallPart(first.index, arguments, first.id, first.name, first.choice)
    text = "".join([part.text for part in run])
    if isinstance(first, Reasoning):
        return Reasoning(text, first.choice)
    return Text(text, first.choice, tuple([logprob for part in run for logprob in part.logprobs]))


def collect(events: Iterable[Event]) -> Result:
    """A whole reply from its events."""
    choices: dict[int, Choice] = {}
    calls: dict[tuple[int, int], list[ToolCallPart]] = {}
    usage = Usage()
    for event in compact(events):
        if isinstance(event, Done):
            usage = event.usage
            continue
        choice = choices.setdefault(event.choice, Choice())
        if isinstance(event, Text):
            choice.text += event.text
            choice.logprobs += event.logprobs
        elif isinstance(event, Reasoning):
            choice.reasoning += event.text
        elif isinstance(event, ToolCallPart):
            calls.setdefault((event.choice, event.index), []).append(event)
        elif isinstance(event, Embedding):
            choice.vector = event.vector
        elif isinstance(event, Scores):
            choice.scores = event.scores
        else:
            choice.finish, choice.stop = event.reason, event.stop
    for (number, _), parts in sorted(calls.items()):
        arguments = "".join([part.arguments for part in parts])
        choices[number].tool_calls.append(ToolCall(parts[0].id, parts[0].name, arguments))
    return Result([choices[number] for number in sorted(choices)], usage)


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()
