"""A chat's messages, from Ollama's form: OpenAI's, but for images, thinking and the names of results."""

from collections import defaultdict, deque
from collections.abc import Sequence

from msgspec import structs

from llm_server.api.fields.content import ContentReader
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.api.openai.messages import ChatMessage, messages_of
from llm_server.generation import Image, Message, ToolCall
from llm_server.prompt.turns import joined

# By the first characters of a file's base64. Ollama's clients send no media type, and a data: URL needs one.
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}


class OllamaMessage(ChatMessage, gc=False):
    images: tuple[str, ...] | None = None
    thinking: str | None = None
    tool_name: str | None = None


def images_of(given: Sequence[str]) -> list[Image]:
    encoded = [each.partition(",")[2] if each.startswith("data:") else each for each in given]
    return [
        Image(f"data:image/{_IMAGE_TYPES.get(each[:4], 'png')};base64,{each}") for each in encoded if each
    ]


def conversation_of(given: Sequence[OllamaMessage], reader: ContentReader) -> tuple[Message, ...]:
    messages, calls = list(messages_of(given, reader)), _OpenCalls(())
    for index, each in enumerate_yielding(given):
        message = messages[index]
        if each.images:
            message = structs.replace(message, parts=joined([*images_of(each.images), *message.parts]))
        if message.role == "assistant":
            calls = _OpenCalls(message.tool_calls)
            message = structs.replace(message, reasoning=each.thinking or message.reasoning)
        elif message.role == "tool":
            answered = calls.answer(message.tool_call_id, each.tool_name or message.name)
            message = structs.replace(message, tool_call_id=answered)
        messages[index] = message
    return tuple(messages)


class _OpenCalls:
    """The calls of the last reply. A result seldom has an id: it names its tool, or just comes in order."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self._answered: set[str] = set()
        self._by_name: dict[str, deque[str]] = defaultdict(deque)
        for call in calls:
            self._by_name[call.name].append(call.id)
            self._by_name[""].append(call.id)

    def answer(self, id: str, name: str) -> str:
        """The id of the call that this result answers, or nothing."""
        waiting = self._by_name[name if name in self._by_name else ""]
        while not id and waiting:
            id = "" if (first := waiting.popleft()) in self._answered else first
        self._answered.add(id)
        return id
