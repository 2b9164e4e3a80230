"""Which of chat_template_kwargs may reach a chat template: plain values, under names of its own."""

import re
from collections.abc import Iterator

MAX_BYTES = 16_384  # of all of them, as JSON

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# Engines merge the kwargs over the template's own variables, and over the arguments of transformers'
# apply_chat_template, one of which is the template's source.
_RESERVED = re.compile(
    r"chat_template\w*|messages|conversations?|tools|documents|add_generation_prompt|continue_final_message"
    r"|\w+_token|\w*special_tokens\w*|tokeniz\w+|processor\w*|padding|truncation|max_length|return_\w+"
    r"|self|kwargs|raise_exception|strftime_now|namespace|range|dict"
)
_OPEN_MARKER = re.compile(r"[<\[][^\s<>\[\]]*\Z")


def why_withheld(name: str, value: object) -> str:
    """Empty if it may be passed on. Whole control tokens in a value are escaped later, as in any text."""
    if not _NAME.fullmatch(name):
        return "it is not the name of a template's variable"
    if _RESERVED.fullmatch(name):
        return "the engine sets that itself"
    if any(_OPEN_MARKER.search(text) for text in _texts(value)):
        return "it ends in the start of a control token, which the text after it could complete"
    return ""


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
