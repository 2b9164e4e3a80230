"""From a query and its documents to engine calls: escaped, fitted to the context, and grouped."""

from typing import cast

from llm_server.generation import Call, Request
from llm_server.prompt.meter import OVERSIZE_FACTOR, Meter, Size, too_long
from llm_server.prompt.target import Target
from llm_server.runtime.pacing import yield_to_loop

# A call is large enough for the engine to batch it, and small enough that others do not wait long behind it.
CALL_DOCUMENTS = 16
CALL_TOKENS = 4096
_TEMPLATE_SHARE = 16  # a cut leaves 1/16 of the context for the separators or template around a pair
_MAX_CHARS_PER_TOKEN = 16


def rerank_calls(request: Request, target: Target, meter: Meter) -> tuple[str, tuple[Call, ...], int]:
    """The query as it is sent, the calls, and about how many tokens they have together."""
    context = target.context
    query = target.escaper.text(request.query)
    query_size = _size(query, context, meter, exactly=bool(request.max_document_tokens))
    room = context - query_size.tokens - context // _TEMPLATE_SHARE
    if query_size.least >= context:
        raise too_long("the query has", query_size, context, "query")
    groups: list[list[str]] = [[]]
    total = in_group = 0
    for index, given in enumerate(request.prompts):
        document = target.escaper.text(cast(str, given))
        if request.max_document_tokens:
            document = _cut(document, min(request.max_document_tokens, max(room, 1)), meter)
        size = _size(f"{query} {document}", context, meter)
        if size.least > context:
            advice = "Shorten it, or set 'max_tokens_per_doc' to have it cut."
            raise too_long(
                f"the query and document {index} have", size, context, f"documents[{index}]", advice
            )
        if groups[-1] and (len(groups[-1]) == CALL_DOCUMENTS or in_group + size.tokens > CALL_TOKENS):
            yield_to_loop()
            groups.append([])
            in_group = 0
        groups[-1].append(document)
        in_group, total = in_group + size.tokens, total + size.tokens
    return query, tuple([Call(documents=tuple(group)) for group in groups]), total


def _size(text: str, context: int, meter: Meter, *, exactly: bool = False) -> Size:
    """A count costs about as much as a small reranker's score, so only a text near the limit gets one."""
    size = meter.byte_bounds(call := Call(prompt=text))
    if size.tokens > OVERSIZE_FACTOR * context:
        return Size(size.tokens, size.tokens, size.tokens)
    return meter.measure(call) if exactly or 4 * size.tokens > 3 * context else size


def _cut(text: str, most: int, meter: Meter) -> str:
    """A beginning of the text that has at most `most` tokens."""
    text = text[: most * _MAX_CHARS_PER_TOKEN]
    if meter.byte_bounds(Call(prompt=text)).most > most:
        while len(text) > 1 and (tokens := meter.measure(Call(prompt=text)).most) > most:
            text = text[: max(1, len(text) * most // tokens)]
    return text
