"""How a document cache becomes the start of a request's prompt."""

import functools
import hashlib
import re

import msgspec
from msgspec import Struct, structs

from llm_server.catalog import Model
from llm_server.config import CacheConfig
from llm_server.generation import EngineInfo, Message, Prefix, Request
from llm_server.prompt.instruct import CLOSING
from llm_server.prompt.prepare import whole_call
from llm_server.store.documents import Document, DocumentCache

DEFAULT_INSTRUCTIONS = (
    "Answer from the documents below. Quote the words that support your answer. "
    "If the documents do not say, admit it and do not guess."
)

_TAG = re.compile(r"<(?=/?document\b)", re.IGNORECASE)


class Opening(Struct, frozen=True):
    """The start of a prompt that is a document cache's: in its first message, or in its raw prompt."""

    cache: DocumentCache
    text: str
    tokens: int  # estimated as for other prefixes, with which it is compared

    def prefixes(self, request: Request, model: Model, scope: str) -> tuple[Prefix, ...]:
        """One for the previous revision, if there is one, and one for this. Their length is in characters.

        They stay the same whatever follows the documents, even within the system message.
        """
        summary, tokens = self.cache.summary, self.tokens
        seed = (scope, model.name, model.config.system_prompt, model.config.prompt_format, summary.id)

        def digest(revision: str) -> str:
            # Some templates write the reasoning effort before the system text.
            return hashlib.sha256(
                msgspec.json.encode((seed, request.reasoning_effort, revision))
            ).hexdigest()[:16]

        whole = Prefix(digest(summary.revision), tokens, len(self.text))
        return (Prefix(digest(summary.previous), tokens // 2, 0), whole) if summary.previous else (whole,)


def system_text(cache: DocumentCache) -> str:
    """Nothing comes after the last document, so one that is added leaves all before it as it was."""
    return "\n\n".join(filter(None, (cache.instructions, *map(_framed, cache.documents))))


def with_documents(request: Request, cache: DocumentCache) -> Request:
    return structs.replace(request, messages=(Message.of("system", system_text(cache)), *request.messages))


def opening_of(cache: DocumentCache, model: Model, config: CacheConfig) -> Opening:
    call = whole_call(with_documents(Request(model.name), cache), model.config, config, model.infos)
    if call.messages:
        return Opening(cache, call.messages[0].text, len(msgspec.json.encode(call.messages[0])) // 4)
    text = str(call.prompt).removesuffix(f"\n\n{CLOSING}")
    return Opening(cache, text, len(text.encode()) // 4)


def infos_for(request: Request, model: Model) -> list[EngineInfo]:
    """The model's engines, as this request's prompt is to be written for them."""
    if request.document_cache and request.toolset:
        return [_without_native_tools(info) for info in model.infos]
    return model.infos


@functools.lru_cache(maxsize=64)
def _without_native_tools(info: EngineInfo) -> EngineInfo:
    """A template may write tools before the system text. Described tools come after the documents."""
    return structs.replace(info, has_tools=False)


def _framed(document: Document) -> str:
    encode = msgspec.json.encode
    metadata = f" metadata={encode(document.metadata).decode()}" if document.metadata else ""
    inside = f" id={encode(document.id).decode()}{metadata}>\n{document.text.strip()}\n"
    # An invisible character keeps a document's own text from ending it or opening another.
    return "<document" + _TAG.sub("<\u200b", inside) + "</document>"
