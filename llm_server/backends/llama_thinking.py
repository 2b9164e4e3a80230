"""Lets a model think before a constrained answer on llama-server.

The engine makes room for thinking only in the grammars that it builds itself, from a JSON schema. One that
it is sent binds from the first token, so the thinking has to be a part of it.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

Render = Callable[[list[dict[str, Any]]], str]  # from messages to the prompt that the template makes of them

_THOUGHT, _ANSWER = "sample-thought", "sample-answer"
# Our grammars write quotation marks and brackets as escapes wherever they are literal.
_ROOT = re.compile(r'("[^"]*"|\[[^\]]*\])|\broot\b')


class ThinkingTags(Struct, frozen=True):
    opening: str  # empty if the prompt has opened the thinking already
    closing: str  # with the white space between it and the answer


def thinking_tags(render: Render) -> ThinkingTags | None:
    """Compares the prompt for a new reply with one for a reply that has thought. None: it will not think."""
    question = {"role": "user", "content": "a"}
    reply = {"role": "assistant", "reasoning_content": _THOUGHT, "content": _ANSWER}
    before, found, after = render([question, reply]).partition(_THOUGHT)
    closing, answered, _ = after.partition(_ANSWER)
    if not (found and answered and closing.strip()):
        return None
    prompt = render([question]).rstrip()
    if not before.startswith(prompt):  # With thinking off, many templates write an empty block.
        return None
    return ThinkingTags(before.removeprefix(prompt).strip(), closing.lstrip())


def after_thinking(grammar: str, tags: ThinkingTags) -> str:
    """A grammar for free text up to the closing tag, and then for what `grammar` allows."""
    tag = tags.closing.rstrip()
    thinking = f"think0 {_literal(tags.closing.removeprefix(tag))}"
    root = f"({_literal(tags.opening)} {thinking})?" if tags.opening else thinking
    rules = [f"root ::= {root} answer", *(_state(tag, matched) for matched in range(len(tag)))]
    return "\n".join([*rules, _ROOT.sub(lambda match: match[1] or "answer", grammar)])


def _state(tag: str, matched: int) -> str:
    """The rule for text that so far ends in `matched` characters of the tag: a state of a string search."""
    options = [f"[^{_escaped(''.join(sorted(set(tag))))}] think0"]
    for character in sorted(set(tag)):
        seen = tag[:matched] + character
        following = max(size for size in range(matched + 2) if seen.endswith(tag[:size]))
        options.append(_literal(character) + ("" if following == len(tag) else f" think{following}"))
    return f"think{matched} ::= {' | '.join(options)}"


def _literal(text: str) -> str:
    return f'"{_escaped(text)}"'


def _escaped(text: str) -> str:
    return "".join([f"\\U{ord(character):08X}" for character in text])
