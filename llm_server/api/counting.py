"""Counts a request's prompt without running it."""

from llm_server.accounts.callers import Caller
from llm_server.generation import Request, Work
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.documents import infos_for
from llm_server.prompt.prepare import whole_call

MAX_COUNTED_TOKENS = 500_000  # tokens; a longer prompt would hold an engine's tokenizer for seconds


def count_prompt(pipeline: Pipeline, request: Request, caller: Caller) -> int:
    """Before any trimming. It is the engine's own count where the engine can count, else an estimate."""
    resolved = pipeline.resolve(request, caller)
    request, model = resolved.request, resolved.model
    call = whole_call(request, model.config, pipeline.config.cache, infos_for(request, model))
    model.unfit_for(Work((call,)))  # raises the refusal that running the request would give
    tokens = pipeline.tokenizer.estimate_call(call)
    return model.counter(call) if model.counter and tokens <= MAX_COUNTED_TOKENS else tokens
