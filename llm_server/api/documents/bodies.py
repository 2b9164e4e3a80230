"""Request and response bodies of the document cache routes. No I/O."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field

from llm_server.api.fields.reading import Fields, Refused
from llm_server.api.openai.options import Options
from llm_server.cache.documents import DocumentCache, Summary
from llm_server.cache.shares import EVERYONE, Share
from llm_server.errors import invalid

EXPORT_FORMAT = "llm-server.document-cache"
EXPORT_VERSION = 1
MAX_DOCUMENTS = 10_000  # in one request

_NAME = re.compile(r"\w[\w.-]{0,99}")


class InputDocument(Struct, gc=False):
    text: str
    id: Annotated[str, Meta(max_length=500)] | int | None = None
    metadata: dict[str, Any] | None = None


InputDocuments = Annotated[list[InputDocument], Meta(max_length=MAX_DOCUMENTS)]


class AddBody(Fields, kw_only=True):
    documents: InputDocuments

    bulk = ("documents",)


class CreateBody(Fields, kw_only=True):
    """Creates a cache. An exported cache has the same shape, so this also imports one."""

    format: str = EXPORT_FORMAT
    version: int = EXPORT_VERSION
    name: str
    model: str = ""
    instructions: str = ""
    filters: Annotated[dict[str, Any], Meta(max_length=100)] = field(default_factory=dict)
    documents: InputDocuments

    bulk = ("documents", "instructions")

    # Refuse this typo: ignoring it would admit the documents that it was meant to keep out.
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

    bulk = ("query",)

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "tools": Refused("use /v1/chat/completions with 'document_cache'"),
    }


class ShareBody(Fields, kw_only=True):
    team: Annotated[str, Meta(max_length=100)] = ""
    everyone: bool = False

    def audience(self) -> str:
        if bool(self.team) == self.everyone:
            raise invalid("Give either 'team', a team's name, or 'everyone': true.", "team")
        return self.team or EVERYONE


def shared_with(share: Share | None) -> dict[str, Any] | None:
    """In the form of the ShareBody that made it."""
    if share is None:
        return None
    return {"team": share.team} if share.team else {"everyone": True}


def described(summary: Summary, owner: str, share: Share | None) -> dict[str, Any]:
    return {
        "object": "document_cache",
        "name": summary.name,
        "model": summary.model,
        "owner": owner,
        "shared_with": shared_with(share),
        "document_count": summary.count,
        "cached_tokens": summary.tokens,
        "bytes": summary.bytes,
        "created_at": summary.created,
        "updated_at": summary.updated,
    }


def detailed(cache: DocumentCache, owner: str, share: Share | None) -> dict[str, Any]:
    """A cache as JSON, without the documents' text."""
    documents = [
        {"id": each.id, "metadata": each.metadata, "bytes": len(each.text.encode())}
        for each in cache.documents
    ]
    rest = {"instructions": cache.instructions, "filters": cache.filters, "documents": documents}
    return described(cache.summary, owner, share) | rest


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
