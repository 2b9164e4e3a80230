"""From a request to the work that its engine is given: rendered, escaped, and fitted to the context."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from llm_server.config import CacheConfig, ModelConfig
from llm_server.generation import Call, EngineInfo, Message, Request, Work
from llm_server.prompt.counting import Tokenizer, audio_tokens, byte_length
from llm_server.prompt.history import count_sent, with_whole_calls, without_past_images
from llm_server.prompt.infill import with_infill_written
from llm_server.prompt.meter import OVERSIZE_FACTOR, Meter, Size, too_long
from llm_server.prompt.normalising import normalise
from llm_server.prompt.outline import Outline, weigh
from llm_server.prompt.rendering import Renderer, engine_stops
from llm_server.prompt.reranking import rerank_calls
from llm_server.prompt.target import Target, target_of
from llm_server.prompt.trimming import Trimmed, trim
from llm_server.runtime.pacing import yield_to_loop

_USUAL_REPLY = 8192  # the most room that is kept for a reply of no stated length
_TOKENS_PER_YIELD = 50_000  # of raw prompts, measured before other greenlets get to run


class Prepared(Struct, frozen=True):
    work: Work
    trimmed: int  # messages dropped
    prompt_tokens: int  # of all calls; an estimate where no count was needed
    max_tokens: int  # the most that one choice can write
    kept: Sequence[Message] = ()  # the prompt's messages: the request's own objects, unless repaired
    counted: bool = False  # a conversation's prompt_tokens is the engine's own count


def prepare(
    request: Request,
    model: ModelConfig,
    cache: CacheConfig,
    engines: Sequence[EngineInfo],
    *,
    max_output: int | None,
    count: Callable[[Call], int] | None,
    tokenizer: Tokenizer,
    overflow_retries: int = 0,
) -> Prepared:
    """`max_output` is the tier's ceiling. `overflow_retries` counts the engine's answers of "too long"."""
    target = target_of(model, engines)
    meter = Meter(target, count, tokenizer, overflow_retries)
    wanted = min(filter(None, (request.max_tokens, model.max_output_tokens, max_output)), default=None)
    # A reply that must have a form, or must call a tool, ends when it is whole.
    formal = request.constraint or (request.toolset and request.toolset.choice == "required")
    # An echo is not searched for stop strings, so its engine alone applies them.
    stop = () if formal or request.echo else request.stop
    if request.infill:
        if request.infill.files and not wanted:  # llama-server gives the files only what the limit leaves
            wanted = target.context // 8
        request, escapes = with_infill_written(request, request.infill, target, tokenizer, wanted or 0)
        raw = _prepare_raw(request, target, meter, wanted, stop)
        return msgspec.structs.replace(raw, work=msgspec.structs.replace(raw.work, escapes=escapes))
    if not request.messages:
        if request.audio:
            work = Work((Call(sampling=request.sampling),), "transcribe", audio=request.audio)
            return Prepared(work, 0, audio_tokens(request.audio.seconds), 0)
        if request.task == "rerank":
            query, calls, tokens = rerank_calls(request, target, meter)
            return Prepared(Work(calls, "rerank", query=query), 0, tokens, 0)
        return _prepare_raw(request, target, meter, wanted, stop)
    messages = _conversation(request, cache, target)
    fixed = (byte_length(target.system_prompt) + _tool_bytes(request)) // 4
    if fixed > OVERSIZE_FACTOR * target.context:
        raise too_long("the system prompt and tools take", Size(fixed, fixed, fixed), target.context, "tools")
    render = Renderer(request, target)
    may_trim = model.overflow == "trim" and not request.keep_all
    fitted = _fit(messages, fixed, render, meter, target, wanted, may_trim)
    call, most = _with_limit(fitted.call, fitted.size, target, wanted)
    work = Work(
        (call,),
        n=request.n,
        instruct=target.instruct,
        described_tools=render.described,
        stop=stop,
        escapes=render.escapes(call),
        keeps_think_tags=model.think_tags == "text",
    )
    trimmed = count_sent(messages) - count_sent(fitted.kept) if len(fitted.kept) < len(messages) else 0
    return Prepared(work, trimmed, fitted.size.tokens, most, tuple(fitted.kept), fitted.size.exact)


def whole_call(
    request: Request, model: ModelConfig, cache: CacheConfig, engines: Sequence[EngineInfo]
) -> Call:
    """The request's first call, never trimmed, and with no token limit."""
    if not request.messages:
        return _first_raw_call(request)
    target = target_of(model, engines)
    return Renderer(request, target)(_conversation(request, cache, target))


def _conversation(request: Request, cache: CacheConfig, target: Target) -> Sequence[Message]:
    """The request's messages, with their history made fit for the target."""
    messages = normalise(request.messages, cache)
    if not target.sees_images:
        messages = without_past_images(messages)
    # Calls that are written into the prompt as text need no repair.
    return with_whole_calls(messages) if target.native_tools else messages


def _fit(
    messages: Sequence[Message],
    fixed: int,
    render: Renderer,
    meter: Meter,
    target: Target,
    wanted: int | None,
    may_trim: bool,
) -> Trimmed:
    context = target.context
    budget = context - max(min(wanted or _USUAL_REPLY, context // 4), 1)
    if len(messages) < context // 8 and fixed + sum(map(weigh, messages)) <= context // 3:
        call = render(messages)
        size = meter.byte_bounds(call)
        if size.most <= budget and _needs_no_count(size, target, wanted):
            return Trimmed(call, messages, size)
    outline = Outline(messages, fixed + target.template_tokens, context)
    weight = outline.weight(outline.last if may_trim else 0)
    size = Size(weight, weight, weight)
    if weight <= OVERSIZE_FACTOR * context:
        if may_trim:
            fitted = trim(outline, render, meter, context, budget)
        else:
            call = render(messages)
            fitted = Trimmed(call, messages, meter.measure(call))
        if fitted.size.least < context:
            return fitted
        size = fitted.size
    if may_trim:
        what = "the system messages, tools and last turn, which are never trimmed, take"
        raise too_long(what, size, context, "messages", "Shorten them, and leave room for a reply.")
    raise too_long("the messages take", size, context, "messages", "Drop some, and leave room for a reply.")


def _tool_bytes(request: Request) -> int:
    return len(msgspec.json.encode(request.toolset.tools)) if request.toolset else 0


def _prepare_raw(
    request: Request, target: Target, meter: Meter, wanted: int | None, stop: tuple[str, ...]
) -> Prepared:
    embedding, context = request.task == "embed", target.context
    calls, tokens, longest = [], 0, 0
    next_yield = _TOKENS_PER_YIELD
    for index, prompt in enumerate(request.prompts):
        if tokens > next_yield:
            yield_to_loop()
            next_yield = tokens + _TOKENS_PER_YIELD
        call = Call(prompt=prompt) if index else _first_raw_call(request)
        size = meter.byte_bounds(call)
        if size.tokens > OVERSIZE_FACTOR * context:
            size = Size(size.tokens, size.tokens, size.tokens, size.exact)
        elif not size.exact and (
            size.most >= context or not (embedding or _needs_no_count(size, target, wanted))
        ):
            size = meter.measure(call)
        if size.least + (not embedding) > context:
            param = "input" if embedding else "prompt"
            what = f"{param} {index} has" if len(request.prompts) > 1 else f"the {param} has"
            raise too_long(what, size, context, param, "" if embedding else "Leave room for a reply.")
        if not embedding:
            call, most = _with_limit(call, size, target, wanted)
            longest = max(longest, most)
        calls.append(call)
        tokens += size.tokens
    return Prepared(Work(tuple(calls), request.task, request.n, stop=stop), 0, tokens, longest)


def _first_raw_call(request: Request) -> Call:
    return Call(
        prompt=request.prompts[0],
        infill=request.infill,
        echo=request.echo,
        stop=engine_stops(request, in_instruct=False),
        sampling=request.sampling,
        logprobs=request.logprobs,
        constraint=request.constraint,
    )


def _needs_no_count(size: Size, target: Target, wanted: int | None) -> bool:
    """Whether the reply's limit can be set from an upper bound on the prompt, at little or no loss."""
    if target.stops_at_context or size.most <= target.context // 8:
        return True
    return not target.narrowed if wanted is None else size.most + wanted <= target.context


def _with_limit(call: Call, size: Size, target: Target, wanted: int | None) -> tuple[Call, int]:
    """The call with its token limit lowered to the room left, and the most that it can then write."""
    context = target.context
    room = context - (size.least if target.stops_at_context and size.least < context else size.most)
    if room < 1:  # it may not fit, and only the engine can tell
        room = max((context - size.least) // 2, 1)
    if wanted is None and not target.narrowed:
        return call, context - size.least
    limit = min(wanted or room, room)
    return msgspec.structs.replace(call, max_tokens=limit), limit
