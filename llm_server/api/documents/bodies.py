"""What the document routes are sent, and what they answer. No I/O."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field

from llm_server.api.fields.reading import Fields, Refused
from llm_server.api.openai.options import Options
from llm_server.errors import invalid
from llm_server.store.documents import DocumentCache, Summary

EXPORT_FORMAT = "llm-server.document-cache"
EXPORT_VERSION = 1
MAX_DOCUMENTS = 10_000  # in one request

_NAME = re.compile(r"\w[\w.-]{0,99}")


class GivenDocument(Struct, gc=False):
    text: str
    id: Annotated[str, Meta(max_length=500)] | int | None = None
    metadata: dict[str, Any] | None = None


GivenDocuments = Annotated[list[GivenDocument], Meta(max_length=MAX_DOCUMENTS)]


class AddBody(Fields, kw_only=True):
    documents: GivenDocuments


class CreateBody(Fields, kw_only=True):
    """An export is such a body too."""

    format: str = EXPORT_FORMAT
    version: int = EXPORT_VERSION
    name: str
    model: str = ""
    instructions: str = ""
    filters: Annotated[dict[str, Any], Meta(max_length=100)] = field(default_factory=dict)
    documents: GivenDocuments

    # Ignored like other unknown fields, it would let in the documents that it was meant to keep out.
    refused: ClassVar[Mapping[str, Refused]] = {"filter": Refused("the field is named 'filters'")}

    def check(self) -> None:
        if self.format != EXPORT_FORMAT:
            raise invalid(
                f"This is not an export of a document cache: 'format' is not {EXPORT_FORMAT}.", "format"
            )
        if self.version != EXPORT_VERSION:
            message = (
                f"This export is of version {self.version}, and this server reads version {EXPORT_VERSION}."
            )
            raise invalid(message, "version")
        if not _NAME.fullmatch(self.name):
            message = "'name' takes up to 100 letters, digits, '_' and, after the first, '-' and '.'."
            raise invalid(message, "name")


class QueryBody(Options, kw_only=True):
    query: str

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "tools": Refused("use /v1/chat/completions with 'document_cache'"),
    }


def described(summary: Summary) -> dict[str, Any]:
    return {
        "object": "document_cache",
        "name": summary.name,
        "model": summary.model,
        "document_count": summary.count,
        "cached_tokens": summary.tokens,
        "bytes": summary.bytes,
        "created_at": summary.created,
        "updated_at": summary.updated,
    }


def detailed(cache: DocumentCache) -> dict[str, Any]:
    """All but the documents' text."""
    documents = [
        {"id": each.id, "metadata": each.metadata, "bytes": len(each.text.encode())}
        for each in cache.documents
    ]
    rest = {"instructions": cache.instructions, "filters": cache.filters, "documents": documents}
    return described(cache.summary) | rest


def exported(cache: DocumentCache) -> dict[str, Any]:
    return {
        "format": EXPORT_FORMAT,
        "version": EXPORT_VERSION,
        "name": cache.summary.name,
        "model": cache.summary.model,
        "instructions": cache.instructions,
        "filters": cache.filters,
        "documents": cache.documents,
    }
