"""The instruct format: a conversation as one text, for an engine's raw completion route."""

from collections.abc import Sequence

from llm_server.generation import Message, Prompt

OPENERS = {"system": "### INSTRUCTION: ", "user": "### USER: ", "assistant": "### ASSISTANT: "}
CLOSING = "### RESPONSE: "
MARKERS = tuple(marker.rstrip() for marker in (*OPENERS.values(), CLOSING))

# An engine that stops by itself reports exact usage, so it is given the markers that usually follow a reply.
# The other two are left out: a model may open with a newline and one of them, and would then say nothing.
ENGINE_STOPS = ("\n### USER:", "\n### INSTRUCTION:")


def write(messages: Sequence[Message], *, continues: bool = False) -> str:
    """`messages` are escaped already, and hold no tool results."""
    turns = [OPENERS[message.role] + message.text for message in messages]
    if not messages or messages[0].role != "system":
        turns.insert(0, OPENERS["system"])
    if continues and messages[-1].role == "assistant":
        turns[-1] = CLOSING + messages[-1].text
    else:
        turns.append(CLOSING)
    return "\n\n".join(turns)


def is_begun(prompt: Prompt) -> bool:
    """Whether the prompt prefills its reply. Escaping ensures that no user's text ends in a marker."""
    return isinstance(prompt, str) and f"\n\n{CLOSING}" in prompt and not prompt.endswith(CLOSING)
