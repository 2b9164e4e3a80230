"""How a document cache becomes the start of a request's prompt."""

import functools
import hashlib
import re

import msgspec
from msgspec import Struct, structs

from llm_server.cache.documents import Document, DocumentCache
from llm_server.cache.snapshots import ANY_SCOPE
from llm_server.config import CacheConfig
from llm_server.generation import EngineInfo, Message, Prefix, Request
from llm_server.pipeline.catalog import Model
from llm_server.prompt.escaping import BREAK, Escaper
from llm_server.prompt.instruct import CLOSING
from llm_server.prompt.prepare import whole_call
from llm_server.prompt.target import target_of
from llm_server.scheduler.payload import Documents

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
    owner: str = ""

    def prefixes(self, request: Request, model: Model, scope: str) -> tuple[Prefix, ...]:
        """One for the previous revision, if there is one, and one for this. Their length is in characters.

        They stay the same whatever follows the documents, even within the system message.
        """
        summary, tokens = self.cache.summary, self.tokens
        seed = (scope, model.name, model.config.system_prompt, model.config.prompt_format, summary.id)

        variables = (request.template_kwargs,) if request.template_kwargs else ()

        def digest(revision: str) -> str:
            # Some templates write the reasoning effort or other variables before the system text.
            return hashlib.sha256(
                msgspec.json.encode((seed, request.reasoning_effort, revision, *variables))
            ).hexdigest()[:16]

        whole = Prefix(digest(summary.revision), tokens, len(self.text))
        return (Prefix(digest(summary.previous), tokens // 2, 0), whole) if summary.previous else (whole,)

    def for_worker(self, request: Request, model: Model) -> Documents:
        id, unscoped = self.cache.summary.id, self.prefixes(request, model, ANY_SCOPE)
        if _has_own_variables(request, model):
            return Documents(id, len(unscoped))
        return Documents(id, len(unscoped), self.owner, tuple([prefix.digest for prefix in unscoped]))


def _has_own_variables(request: Request, model: Model) -> bool:
    """Whether the template may write a reader's words before the documents, and so into their snapshot."""
    defaults = model.config.defaults.chat_template_kwargs or {}
    variables = (request.template_kwargs or {}).items()
    return any(not isinstance(value, bool) and value != defaults.get(name) for name, value in variables)


def system_text(cache: DocumentCache, escaper: Escaper) -> str:
    """Nothing comes after the last document, so one that is added leaves all before it as it was."""
    documents = [_framed(document, escaper) for document in cache.documents]
    return "\n\n".join(filter(None, (escaper.own_breaks(cache.instructions), *documents)))


def with_documents(request: Request, cache: DocumentCache, model: Model) -> Request:
    text = system_text(cache, target_of(model.config, model.infos).escaper)
    messages = (Message.of("system", text), *request.messages)
    return structs.replace(request, messages=messages, document_cache=cache.summary.name)


def opening_of(cache: DocumentCache, model: Model, config: CacheConfig, owner: str = "") -> Opening:
    call = whole_call(with_documents(Request(model.name), cache, model), model.config, config, model.infos)
    if call.messages:
        return Opening(cache, call.messages[0].text, len(msgspec.json.encode(call.messages[0])) // 4, owner)
    text = str(call.prompt).removesuffix(f"\n\n{CLOSING}")
    return Opening(cache, text, len(text.encode()) // 4, owner)


def infos_for(request: Request, model: Model) -> list[EngineInfo]:
    """The model's engines, as this request's prompt is to be written for them."""
    if request.document_cache and request.toolset:
        return [_without_native_tools(info) for info in model.infos]
    return model.infos


@functools.lru_cache(maxsize=64)
def _without_native_tools(info: EngineInfo) -> EngineInfo:
    """A template may write tools before the system text. Described tools come after the documents."""
    return structs.replace(info, has_tools=False)


def _framed(document: Document, escaper: Escaper) -> str:
    encode = msgspec.json.encode
    metadata = f" metadata={encode(document.metadata).decode()}" if document.metadata else ""
    inside = f" id={encode(document.id).decode()}{metadata}>\n{document.text.strip()}\n"
    # An invisible character keeps a document's own text from ending it or opening another.
    return "<document" + _TAG.sub(f"<{BREAK}", escaper.own_breaks(inside)) + "</document>"
