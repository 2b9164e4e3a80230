"""Having the model read a document cache, and storing it once that has worked."""

from msgspec import structs

from llm_server.api.exchange import Exchange
from llm_server.catalog import Model
from llm_server.documents import opening_of
from llm_server.errors import CONTEXT_EXCEEDED, GatewayError, invalid
from llm_server.generation import Call, Message, Request, Usage
from llm_server.pipeline import Pipeline
from llm_server.prompt.meter import HOPELESS, Meter, Size
from llm_server.prompt.target import target_of
from llm_server.store.documents import DocumentCache, DocumentCaches

MOST_ROOM = 1024  # for a question and its answer; an eighth of a smaller context


def build(
    exchange: Exchange, caches: DocumentCaches, cache: DocumentCache, model: Model
) -> tuple[DocumentCache, Usage]:
    """The cache as it was stored, and what reading it took. If this raises, nothing was stored."""
    pipeline = exchange.pipeline
    config = pipeline.config
    caches.check(cache, config.storage)
    size = _measure(pipeline, cache, model)
    # The worker saves the documents by themselves. This question only keeps the response cache out of it.
    question = Message.of("user", cache.summary.revision[:6])
    with caches.draft(cache, config.limits.max_wait_seconds + config.limits.max_generation_seconds) as name:
        request = Request(cache.summary.model, (question,), max_tokens=1, document_cache=name)
        try:
            usage = exchange.submit(request).collect().usage
        except GatewayError as error:
            if error.code != CONTEXT_EXCEEDED:
                raise
            raise _too_long(
                cache, model, f"more than the engine takes (about {size.tokens} tokens)"
            ) from None
        if not size.exact:  # only now has the engine counted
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
    if rough <= HOPELESS * target.context:
        text = opening_of(cache, model, pipeline.config.cache).text
        size = Meter(target, model.counter, pipeline.tokenizer, 0).measure(Call(prompt=text))
    _check(cache, model, size)
    return size


def _check(cache: DocumentCache, model: Model, size: Size) -> None:
    context, room = _space(model)
    if size.tokens > context - room:
        raise _too_long(
            cache, model, f"{size.tokens} tokens" if size.exact else f"about {size.tokens} tokens"
        )


def _space(model: Model) -> tuple[int, int]:
    context = target_of(model.config, model.infos).context
    return context, min(context // 8, MOST_ROOM)


def _too_long(cache: DocumentCache, model: Model, amount: str) -> GatewayError:
    context, room = _space(model)
    message = (
        f"The documents would take {amount}, and at most {context - room} fit: the model's context is "
        f"{context}, of which {room} are kept for a question and its answer."
    )
    if cache.summary.previous:
        message += f" The cache stays as it was, with {cache.summary.tokens}."
    return invalid(message, "documents", CONTEXT_EXCEEDED)
