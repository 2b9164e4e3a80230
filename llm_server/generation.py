"""The shared vocabulary: what a dialect asks for, what an engine is sent, and what comes back."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls"]
Prompt = str | tuple[int, ...]
Task = Literal["generate", "embed"]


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
    """A form that the output must have.

    `source` is text so that the order of a schema's properties, which shapes the output, is part of
    the cache key: the pattern, a JSON array of the choices, the schema as JSON, or GBNF.
    """

    kind: Literal["regex", "choice", "json", "grammar"]
    source: str
    whitespace: str | None = None  # with "json": a regex for the space between JSON tokens


class Sampling(Value, frozen=True):
    """None leaves the choice to the engine. A dialect passes a value that switches a sampler off as it is."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 is off
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: tuple[str, ...] | None = None


class Request(Value, frozen=True):
    """One request in no dialect. It has `messages`, or else `prompts`: raw prompts or texts to embed."""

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
    continues: bool = False  # a last assistant message is the start of the reply, in any format
    keep_all: bool = False  # refuse it rather than trim it
    user: str = ""
    prompt_cache_key: str = ""
    document_cache: str = ""


# What an engine is sent.


class Call(Value, frozen=True):
    """One call of an engine: `messages` go to its chat route, else `prompt` goes to its raw route."""

    messages: tuple[Message, ...] = ()
    prompt: Prompt = ""
    max_tokens: int | None = None  # None: until the model stops or the context is full
    stop: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    logprobs: int | None = None
    constraint: Constraint | None = None
    toolset: Toolset | None = None  # only where the engine's template has tools
    reasoning_effort: str = ""


class Work(Value, frozen=True):
    """All that decides an answer, and so the body of its cache key.

    One slot runs each call `n` times; the i-th run of call c is choice c * n + i.
    """

    calls: tuple[Call, ...]
    task: Task = "generate"
    n: int = 1
    stop: tuple[str, ...] = ()  # the caller's stop strings; a call's are those that its engine may apply
    instruct: bool = False  # the prompt is in the instruct format, so role markers end the reply
    described_tools: Toolset | None = None  # described in the prompt, so calls are read from the text


class Prefix(Struct, frozen=True, array_like=True):
    """Names the start of a prompt without holding its text."""

    digest: str  # 16 hex digits, chained over the scope, the model and all that comes before the cut
    tokens: int  # an estimate
    length: int  # of the first call: so many of its messages, or so many items of its prompt


class Placement(Struct, frozen=True):
    """Where on its engine a call runs, and whose cached work it may use."""

    slot: int = 0
    reuse: bool = True  # False: the slot holds another scope's prompt
    salt: str = ""  # for engines that keep their own cache apart by a name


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
    embeds: bool = False
    counts: bool = False  # it can count a prompt's tokens
    stops_at_context: bool = False  # it accepts a max_tokens that goes past the context
    saves_state: bool = False
    state_format: str = ""  # changes when saved states can no longer be restored
    template_tokens: int = 0  # the most that its template adds to a short conversation by itself
    control_tokens: tuple[str, ...] = ()


# What comes back. Events cross Redis as short JSON arrays.


class Logprob(Struct, frozen=True, array_like=True):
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


class Finish(Tagged, frozen=True, tag="f"):
    reason: FinishReason
    stop: str = ""  # the caller's stop string that ended it, where that is known
    choice: int = 0


class Done(Tagged, frozen=True, tag="d"):
    """The last event of a whole reply. One that lacks it was cut off."""

    usage: Usage


Event = Text | Reasoning | ToolCallPart | Embedding | Finish | Done


class Choice(Struct):
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    vector: bytes = b""
    finish: FinishReason = "stop"
    stop: str = ""


class Result(Struct):
    choices: list[Choice]
    usage: Usage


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
        else:
            choice.finish, choice.stop = event.reason, event.stop
    for (number, _), parts in sorted(calls.items()):
        arguments = "".join([part.arguments for part in parts])
        choices[number].tool_calls.append(ToolCall(parts[0].id, parts[0].name, arguments))
    return Result([choices[number] for number in sorted(choices)], usage)


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()
