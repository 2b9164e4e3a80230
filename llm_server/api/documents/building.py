"""Runs a document cache's prompt through the model, and stores the cache if that succeeds."""

from msgspec import structs

from llm_server.api.context import RequestContext
from llm_server.cache.documents import DocumentCache, DocumentCaches
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError, invalid
from llm_server.generation import Call, Message, Request, Usage
from llm_server.pipeline.catalog import Model
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.documents import opening_of
from llm_server.prompt.meter import OVERSIZE_FACTOR, Meter, Size
from llm_server.prompt.target import target_of

MAX_RESERVED_TOKENS = 1024  # for a question and its answer; an eighth of a smaller context


def build(
    ctx: RequestContext, caches: DocumentCaches, cache: DocumentCache, model: Model
) -> tuple[DocumentCache, Usage]:
    """Returns the stored cache and the usage of reading it. If this raises, nothing was stored."""
    pipeline = ctx.pipeline
    config = pipeline.config
    caches.check(cache, config.storage)
    size = _measure(pipeline, cache, model)
    # The worker's snapshot holds only the documents. A unique question avoids a response cache hit.
    question = Message.of("user", cache.summary.revision[:6])
    with caches.draft(cache, config.limits.max_wait_seconds + config.limits.max_generation_seconds) as name:
        request = Request(cache.summary.model, (question,), max_tokens=1, document_cache=name)
        try:
            usage = ctx.submit(request).collect().usage
        except GatewayError as error:
            if error.code != CONTEXT_EXCEEDED:
                raise
            raise _too_long(
                cache, model, f"more than the engine takes (about {size.tokens} tokens)"
            ) from None
        if not size.exact:  # replace the estimate with the engine's own count
            size = Size(usage.prompt_tokens, usage.prompt_tokens, usage.prompt_tokens, exact=True)
            _check(cache, model, size)
        cache = structs.replace(cache, summary=structs.replace(cache.summary, tokens=size.tokens))
        caches.save(cache, config.storage)
    return cache, usage


def _measure(pipeline: Pipeline, cache: DocumentCache, model: Model) -> Size:
    target = target_of(model.config, model.infos)
    rough = (len(cache.instructions) + sum([len(document.text) for document in cache.documents])) // 4
    rough = max(rough, cache.summary.bytes // 24)  # metadata is read too; JSON can take 6 bytes a character
    size = Size(rough, rough, rough)
    if rough <= OVERSIZE_FACTOR * target.context:
        text = opening_of(cache, model, pipeline.config.cache).text
        size = Meter(target, model.counter, pipeline.tokenizer, 0).measure(Call(prompt=text))
    _check(cache, model, size)
    return size


def _check(cache: DocumentCache, model: Model, size: Size) -> None:
    context, reserve = _context_and_reserve(model)
    if size.tokens > context - reserve:
        raise _too_long(
            cache, model, f"{size.tokens} tokens" if size.exact else f"about {size.tokens} tokens"
        )


def _context_and_reserve(model: Model) -> tuple[int, int]:
    context = target_of(model.config, model.infos).context
    return context, min(context // 8, MAX_RESERVED_TOKENS)


def _too_long(cache: DocumentCache, model: Model, amount: str) -> GatewayError:
    context, reserve = _context_and_reserve(model)
    message = (
        f"The documents would take {amount}, and at most {context - reserve} fit: the model's context is "
        f"{context}, of which {reserve} are kept for a question and its answer."
    )
    if cache.summary.previous:
        message += f" The cache stays as it was, with {cache.summary.tokens}."
    return invalid(message, "documents", CONTEXT_EXCEEDED)
