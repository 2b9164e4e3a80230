"""Reranking. Jina's and Cohere's clients differ little, so every route takes and gives the fields of both."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from flask import Blueprint, Response
from msgspec import Meta, Raw

from llm_server.api.body import json_response
from llm_server.api.context import current
from llm_server.api.fields.reading import Fields, Preference, Refused, read
from llm_server.api.json_pieces import lazy_array
from llm_server.errors import invalid
from llm_server.generation import Request, Result

blueprint = Blueprint("rerank", __name__)

Document = str | dict[str, Raw]


class RerankBody(Fields, kw_only=True):
    query: str
    documents: tuple[Document, ...]
    model: str = ""
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all
    return_documents: bool | None = None
    rank_fields: Annotated[tuple[str, ...], Meta(max_length=64)] = ("text",)
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] = 0
    user: str = ""

    bulk = ("documents",)

    refused: ClassVar[Mapping[str, Refused]] = {
        "max_chunks_per_doc": Preference("a document is scored whole", neutral=(1,)),
        "truncate_prompt_tokens": Preference("only max_tokens_per_doc has documents cut"),
        "max_tokens_per_query": Preference("a query is never cut", neutral=(0,)),
        "priority": Preference("the account's tier sets the priority", neutral=(0,)),
        "instruction": Refused("the engine is given only the query and the documents"),
        "relevant_spans": Refused("a document is scored whole"),
        "return_embeddings": Refused("a reranker gives only scores"),
    }


@blueprint.post("/v1/rerank")
@blueprint.post("/rerank")
def jina() -> Response:
    return _rerank(return_documents=True)


@blueprint.post("/v2/rerank")
def cohere() -> Response:
    return _rerank(return_documents=False)


def _rerank(*, return_documents: bool) -> Response:
    """`return_documents` is the route's default."""
    ctx = current()
    ctx.authenticate()
    body = read(ctx.body(Raw), RerankBody)
    if len(body.documents) > (most := ctx.pipeline.config.limits.max_inputs):  # before reading each one
        message = f"'documents' comes to {len(body.documents)}, and the limit (max_inputs) is {most}."
        raise invalid(message, "documents")
    if body.return_documents is None:
        body.return_documents = return_documents
    reply = ctx.submit(_request(body))
    return json_response(_reply(reply.collect(), reply.model, ctx.id, body))


def _request(body: RerankBody) -> Request:
    return Request(
        body.model,
        prompts=tuple([_text(each, index, body.rank_fields) for index, each in enumerate(body.documents)]),
        task="rerank",
        query=body.query,
        max_document_tokens=body.max_tokens_per_doc or None,
        user=body.user,
        ignored=body.ignored,
    )


def _text(document: Document, index: int, names: tuple[str, ...]) -> str:
    """An object is ranked by its one field, or by a line of "name: value" for each of several."""
    if isinstance(document, str):
        return document
    try:
        texts = {name: msgspec.json.decode(document[name], type=str) for name in names if name in document}
    except msgspec.ValidationError:
        texts = {}
    if not texts:
        param = f"documents[{index}]"
        raise invalid(
            f"'{param}' must be a string, or an object with a string in 'text' or each of 'rank_fields'.",
            param,
        )
    return texts[names[0]] if len(names) == 1 else "\n".join([f"{name}: {texts[name]}" for name in texts])


def _reply(result: Result, model: str, request_id: str, body: RerankBody) -> dict[str, Any]:
    scores = [score for choice in result.choices for score in choice.scores]
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]

    def entry(_: int, index: int) -> dict[str, Any]:
        ranked, document = {"index": index, "relevance_score": scores[index]}, body.documents[index]
        if not body.return_documents:
            return ranked
        return {**ranked, "document": {"text": document} if isinstance(document, str) else document}

    tokens = result.usage.prompt_tokens
    return {
        "id": request_id,
        "object": "list",
        "model": model,
        "results": lazy_array(entry, best_first),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"billed_units": {"input_tokens": tokens}, "tokens": {"input_tokens": tokens}},
    }
