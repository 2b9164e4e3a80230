"""Reading from an engine's refusal which of a call's preferences it does not take."""

import re
from collections.abc import Mapping

from msgspec import Struct

from llm_server.backends.abilities import CONTINUE
from llm_server.errors import GatewayError

_FIELD = r"(?:request )?(?:field|parameter|param|argument|keyword|key|name|propert(?:y|ies)|input)s?\b"
# How OpenAI, pydantic, serde, Go, JSON Schema validators, Groq, LiteLLM and others say "no such field".
_UNKNOWN = re.compile(
    rf"(?:unknown|unrecogni[sz]ed|unexpected|unsupported|extra|additional|does not support) {_FIELD}"
    rf"|extra_forbidden|{_FIELD} \W?\w+\W? is (?:unsupported|not supported|not allowed)",
    re.IGNORECASE,
)
_LIST_OF_KNOWN = re.compile(
    rf"expected one of|(?<!not )\b(?:allowed|supported|valid|known) {_FIELD}", re.IGNORECASE
)


class RefusedFields(Struct, frozen=True):
    names: tuple[str, ...] = ()
    unknown: bool = False  # the engine takes no such fields at all, so other requests may do without them too


def refused_fields(error: GatewayError, sent: Mapping[str, str], tentative: frozenset[str]) -> RefusedFields:
    """`sent` has the engine's name for each preference in the call, and `tentative` those that it may lack.

    Engines quote the body in their errors, so tentative fields are blamed before any other that is named.
    """
    named = _named_in(error.message, sent)
    blamed = [name for name in named if name in tentative] or named
    if not blamed:
        return RefusedFields(tuple([name for name in sent if name in tentative]))
    # Only the redacted message counts here: a prompt that the engine quotes must not affect other users.
    words = error.redacted
    unknown = any(
        _UNKNOWN.search(words)
        or re.search(rf"\b{sent[name]}\W? is (unsupported|not supported)(?! with)", words)
        for name in blamed
    )
    return RefusedFields(tuple(blamed), unknown and set(blamed) <= set(_named_in(words, sent)))


def _named_in(message: str, sent: Mapping[str, str]) -> list[str]:
    words = set(re.findall(r"\w+", _LIST_OF_KNOWN.split(message)[0]))
    if "add_generation_prompt" in words:  # the two are sent together
        words.add(CONTINUE)
    return [name for name, spelled in sent.items() if spelled in words]
