"""The optional clean-ups of a conversation, which apply to the engine's prompt and the cache key alike."""

from collections.abc import Sequence

from llm_server.config import CacheConfig
from llm_server.generation import Message


def normalise(messages: Sequence[Message], cache: CacheConfig) -> Sequence[Message]:
    if cache.drop_assistant_history:
        messages = _without_assistant_history(messages)
    if cache.drop_adjacent_duplicates:
        # Keep duplicate tool calls and results: both calls were made, and each needs its result.
        messages = [
            message
            for index, message in enumerate(messages)
            if not index or message != messages[index - 1] or message.tool_calls or message.role == "tool"
        ]
    return messages


def _without_assistant_history(messages: Sequence[Message]) -> list[Message]:
    """The turn in progress stays whole: an agent that forgot its own calls would repeat them for ever."""
    last_user = next((i for i in reversed(range(len(messages))) if messages[i].role == "user"), 0)
    kept = [message for message in messages[:last_user] if message.role in ("system", "user")]
    for index in range(last_user, len(messages)):
        if messages[index].role == "assistant":
            return [*kept, *messages[index:]]
        if messages[index].role != "tool":  # a late result, whose call is gone
            kept.append(messages[index])
    return kept
