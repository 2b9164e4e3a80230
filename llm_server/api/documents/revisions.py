"""A document cache's next revision: which of the given documents it takes in. No I/O."""

import hashlib
import secrets
import time
from collections.abc import Sequence

import msgspec
from msgspec import Struct, structs

from llm_server.api.documents.bodies import CreateBody, InputDocument
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.cache.documents import VERSION, Document, DocumentCache, Summary
from llm_server.errors import GatewayError, invalid
from llm_server.pipeline.documents import DEFAULT_INSTRUCTIONS

MAX_FILTER_BYTES = 16_384


class Revision(Struct, frozen=True):
    cache: DocumentCache
    added: int
    filtered: int  # left out by the filters
    duplicates: int  # there already


def empty_cache(body: CreateBody, model: str) -> DocumentCache:
    if len(msgspec.json.encode(body.filters)) > MAX_FILTER_BYTES:
        raise invalid(f"'filters' may take at most {MAX_FILTER_BYTES} bytes.", "filters")
    now = int(time.time())
    summary = Summary(
        version=VERSION,
        id=secrets.token_hex(12),
        name=body.name,
        model=model,
        revision="",
        created=now,
        updated=now,
    )
    return DocumentCache(summary, body.instructions.strip() or DEFAULT_INSTRUCTIONS, body.filters, ())


def revised(cache: DocumentCache, given: Sequence[InputDocument]) -> Revision:
    """Sending a document again changes nothing, so a request that timed out can be repeated."""
    documents = {document.id: document for document in cache.documents}
    filters = {key: _values(wanted) for key, wanted in cache.filters.items()}
    filtered = 0
    for index, each in enumerate_yielding(given):
        if not each.text.strip():
            raise invalid(f"'documents[{index}].text' is empty.", f"documents[{index}].text")
        document = Document(each.text, _id_of(each), each.metadata or {})
        metadata = document.metadata
        if not all(key in metadata and wanted & _values(metadata[key]) for key, wanted in filters.items()):
            filtered += 1
        elif documents.setdefault(document.id, document) != document:
            message = (
                f"Another document has the id {document.id!r}. Give this one another, or make the cache anew."
            )
            raise GatewayError(409, "already_exists", message, param=f"documents[{index}].id")
    added = len(documents) - len(cache.documents)
    if added:
        kept = tuple(documents.values())
        summary = structs.replace(
            cache.summary,
            revision=secrets.token_hex(8),
            previous=cache.summary.revision,
            updated=int(time.time()),
            count=len(kept),
            bytes=len(msgspec.json.encode((cache.instructions, cache.filters, kept))),
        )
        cache = structs.replace(cache, summary=summary, documents=kept)
    return Revision(cache, added, filtered, len(given) - added - filtered)


def _id_of(given: InputDocument) -> str:
    if given.id not in (None, ""):
        return str(given.id)
    content = msgspec.json.encode((given.text, given.metadata or {}), order="sorted")
    return hashlib.sha256(content).hexdigest()[:10]


def _values(value: object) -> set[object]:
    """The values that a filter or a metadata field stands for: a list means any of its items.

    Booleans are encoded, because in Python true would equal 1.
    """
    return {
        msgspec.json.encode(each, order="sorted") if isinstance(each, list | dict | bool) else each
        for each in (value if isinstance(value, list) else [value])
    }
