"""A request's preferences: filled in from the model's defaults, and left out where they cannot be honoured.

What is left out is named to the client. With strict_fields, the request is refused instead.
"""

from collections.abc import Collection, Sequence
from urllib.parse import quote

from msgspec import Struct, structs

from llm_server.backends.abilities import without
from llm_server.errors import unsupported
from llm_server.generation import Ignored, Request, Work
from llm_server.pipeline.catalog import Engine, Model
from llm_server.sampling import Defaults, Sampling

MAX_LISTED_CHARS = 1000  # proxies refuse a response whose headers take more than a few KB
_MAX_NAME_CHARS = 100
_NO_DEFAULTS = Defaults()
_THINKING = ("enable_thinking", "thinking", "reasoning_effort")  # among chat_template_kwargs


class Fitted(Struct, frozen=True):
    work: Work  # without what was left out, so its cache key is that of what the engine is sent
    ignored: Sequence[Ignored]
    unfit: str  # as in a Job


def apply_preferences(request: Request, model: Model) -> Request:
    config = model.config
    if request.ignored and config.strict_fields:
        raise unsupported(request.ignored[0].param, request.ignored[0].why)
    if request.task != "generate" or config.defaults == _NO_DEFAULTS:
        return request
    return _with_defaults(request, config.defaults)


def fit_to_engines(work: Work, model: Model, refused: Collection[str]) -> Fitted:
    """Leave out the least that lets a working engine run it. `refused`: by earlier attempts at this work."""
    unfit = model.unfit_for(work)
    if model.config.strict_fields:
        return Fitted(work, (), unfit)
    call = work.calls[0]
    able = [engine for engine in model.engines if engine.id not in unfit]

    def lacking(engine: Engine) -> list[Ignored]:
        return engine.backend.lacking(call, refused=(*engine.info.refused_fields, *refused))

    lacks = {engine.id: lacking(engine) for engine in able}
    ignored: list[Ignored] = []
    if any(lacks.values()):
        best = min(able, key=lambda engine: (model.state_of(engine.id) != "ready", len(lacks[engine.id])))
        # Leaving one out can make another count: a seed matters once the temperature is no longer 0.
        while more := lacking(best):
            ignored += more
            call = without(call, [each.param for each in more])
        work = structs.replace(work, calls=(call, *work.calls[1:]))
        unfit += "".join([f"{engine.id}," for engine in able if lacking(engine)])
    return Fitted(work, ignored, unfit)


def listed(ignored: Sequence[Ignored]) -> str:
    """The names as one line for a header or a record. A client may have chosen them, so they are encoded."""
    line = ""
    for param in dict.fromkeys([each.param for each in ignored]):
        name = quote(param[:_MAX_NAME_CHARS], safe="[]")
        if len(line) + len(name) > MAX_LISTED_CHARS:
            return f"{line}..."
        line += f"{name}, "
    return line.removesuffix(", ")


def _with_defaults(request: Request, defaults: Defaults) -> Request:
    given = structs.asdict(request.sampling)
    sampling = {name: getattr(defaults, name) if value is None else value for name, value in given.items()}
    request = structs.replace(
        request,
        sampling=Sampling(**sampling),
        max_tokens=request.max_tokens or defaults.max_tokens,
        stop=request.stop or ((defaults.stop,) if isinstance(defaults.stop, str) else defaults.stop),
    )
    if not request.messages:
        return request
    kwargs, effort = dict(defaults.chat_template_kwargs or {}), request.reasoning_effort
    if effort:  # the request has chosen how to think, so no default may say otherwise
        kwargs = {name: value for name, value in kwargs.items() if name not in _THINKING}
    elif (thinks := kwargs.get("enable_thinking")) is False:
        effort = "none"
    else:
        effort = defaults.reasoning_effort or ("medium" if thinks else "")
    kwargs |= request.template_kwargs or {}
    return structs.replace(request, reasoning_effort=effort, template_kwargs=kwargs or None)
