"""The content of a compaction item. It holds the summary itself, so nothing is stored and nothing expires."""

import base64

from llm_server.generation import Message

_PREFIX = "llm-server.v1."
_HEADING = "A summary of the conversation so far, which stands in for its earlier turns:\n\n"


def encode_summary(summary: str) -> str:
    return _PREFIX + base64.urlsafe_b64encode(summary.encode()).decode()


def decode_summary(content: str) -> str | None:
    """None for what another server wrote."""
    if not content.startswith(_PREFIX):
        return None
    try:
        return base64.urlsafe_b64decode(content.removeprefix(_PREFIX)).decode()
    except ValueError:
        return None


def summary_message(summary: str) -> Message:
    """The user's, since a client can write a compaction item as easily as a message."""
    return Message.of("user", _HEADING + summary)
