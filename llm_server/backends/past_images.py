"""Goes on with a conversation whose earlier images the engine refuses.

A generic engine says only by refusing that its model cannot see. One that can may still refuse a damaged
image, one in a tool's result, or too many. Each words that differently, so any refusal is tried again.
"""

from contextlib import closing

from msgspec import structs

from llm_server.backends.contract import Backend, Events
from llm_server.errors import GatewayError
from llm_server.generation import Call, EngineInfo, Placement
from llm_server.prompt.history import without_past_images


def generate(backend: Backend, call: Call, info: EngineInfo, placement: Placement) -> Events:
    """Like `backend.generate`. A call that is refused is sent once more, with notes for its past images."""
    messages = without_past_images(call.messages) if info.has_images else call.messages
    if messages is call.messages:
        return backend.generate(call, info, placement)
    return _either(backend, call, structs.replace(call, messages=tuple(messages)), info, placement)


def _either(backend: Backend, call: Call, fallback: Call, info: EngineInfo, placement: Placement) -> Events:
    began = False
    try:
        with closing(backend.generate(call, info, placement)) as events:
            for event in events:
                began = True
                yield event
        return
    except GatewayError as error:
        if began or error.code != "engine_refused":
            raise
    yield from backend.generate(fallback, info, placement)
