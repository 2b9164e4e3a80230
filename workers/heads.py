"""The head of a prompt: the part that other requests share, which is its documents or its system text."""

import itertools
from os.path import commonprefix

from msgspec import structs

from llm_server.backends import Backend
from llm_server.generation import Call, EngineInfo, Message, Prefix
from llm_server.prompt.instruct import OPENERS
from llm_server.store.orders import Order

_STRANGER = "⁂"  # stands for whatever another request has after the head


def head_of(order: Order) -> Prefix | None:
    if order.documents:
        return order.prefixes[order.documents.prefixes - 1]
    if order.work.instruct:
        return order.prefixes[0]
    messages = order.work.calls[0].messages
    system = sum(1 for _ in itertools.takewhile(lambda message: message.role == "system", messages))
    return next((prefix for prefix in order.prefixes if prefix.length == system < len(messages)), None)


def head_text(order: Order, head: Prefix, backend: Backend, info: EngineInfo) -> str:
    """The head as the engine sees it. Only the engine knows its template, so two prompts are compared."""
    call = order.work.calls[0]
    if not call.messages:
        return str(call.prompt[: head.length]).rstrip()
    if order.documents:
        start: tuple[Message, ...] = (Message.of("system", call.messages[0].text[: head.length] + _STRANGER),)
    else:
        start = call.messages[: head.length]
    other = structs.replace(call, messages=(*start, Message.of("user", _STRANGER)))
    texts = [backend.render(each, info) or "" for each in (call, other)]
    # White space at the end would be one token here and another in a whole prompt.
    return commonprefix(texts).rstrip()  # noqa: RUF071


def is_conversation(call: Call) -> bool:
    """Whether it has earlier turns, and so is likely to have later ones."""
    if isinstance(call.prompt, str) and f"\n\n{OPENERS['assistant']}" in call.prompt:
        return True
    return any(message.role == "assistant" for message in call.messages[:-1])
