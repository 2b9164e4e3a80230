"""A conversation's items, in their stored form, as the messages that a model reads. No item is an error."""

from collections.abc import Iterable, Sequence

import msgspec

from llm_server.api.fields.content import ContentReader, arguments_text
from llm_server.api.responses.builtin_tools import BUILTIN_CALLS
from llm_server.api.responses.items import Item, string_of
from llm_server.api.responses.summaries import decode_summary, summary_message
from llm_server.api.responses.tools import CUSTOM_FIELD, flat_name
from llm_server.generation import Image, Message, ToolCall
from llm_server.prompt.history import note
from llm_server.prompt.turns import joined

_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_BUILTIN_OUTPUTS = ("local_shell_call_output", "shell_call_output", "apply_patch_call_output")
_COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")  # Codex has the last two as well
_SKIPPED = ("additional_tools", "compaction_trigger")


class _AssistantTurn:
    """Reasoning, text and calls, which are separate items but which engines take as one message."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[ToolCall] = []
        self.has_message = False

    def messages(self) -> list[Message]:
        if not (self.has_message or self.texts or self.calls):
            return []
        reasoning = "".join(self.thoughts)
        return [Message("assistant", joined(self.texts), reasoning=reasoning, tool_calls=tuple(self.calls))]


def messages_of(items: Iterable[Item], instructions: str, reader: ContentReader) -> tuple[Message, ...]:
    messages = [Message.of("system", instructions)] if instructions else []
    turn = _AssistantTurn()
    unanswered: set[str] = set()
    held: list[Message] = []  # items of other types, which would come between a call and its output
    for item in items:
        kind = item["type"]
        if kind in _SKIPPED:
            continue
        if call := _call(item):
            turn.calls.append(call)
            unanswered.add(call.id)
        elif kind == "reasoning" or kind.endswith("_call") or item.get("role") == "assistant":
            if turn.has_message and not turn.calls:
                messages += turn.messages()
                turn = _AssistantTurn()
            _add(turn, item, reader)
        elif (message := _message(item, reader)).role != "tool" and kind != "message" and unanswered:
            held.append(message)
        else:
            messages += turn.messages()
            turn = _AssistantTurn()
            if message.role == "tool":
                unanswered.discard(message.tool_call_id)
                messages.append(message)
            else:
                unanswered.clear()
                held.append(message)
            if not unanswered:
                messages += held
                held = []
    return (*messages, *turn.messages(), *held)


def _call(item: Item) -> ToolCall | None:
    """The call in an item, if it is one that the client ran."""
    kind = item["type"]
    if kind in BUILTIN_CALLS and _has_client_call(item):
        arguments = item.get(BUILTIN_CALLS[kind].field)
        if isinstance(arguments, dict) and kind != "tool_search_call":
            offered = BUILTIN_CALLS[kind].parameters["properties"]  # models imitate their earlier calls
            arguments = {key: value for key, value in arguments.items() if key in offered and value}
        return ToolCall(item["call_id"], kind.removesuffix("_call"), arguments_text(arguments))
    if kind not in ("function_call", "custom_tool_call") or not item["name"]:
        return None
    arguments = item["arguments"] if kind == "function_call" else _json({CUSTOM_FIELD: item["input"]})
    return ToolCall(item["call_id"], flat_name(item.get("namespace"), item["name"]), arguments)


def _add(turn: _AssistantTurn, item: Item, reader: ContentReader) -> None:
    if item["type"] == "message":
        turn.texts += [part["text"] for part in item["content"]]
        turn.has_message = True
    elif item["type"] == "reasoning":
        turn.thoughts += [part["text"] for part in item["content"] or item["summary"]]
    else:  # such as the call of a hosted tool
        turn.texts.append(reader.text(item).rstrip("\n") + "\n")


def _message(item: Item, reader: ContentReader) -> Message:
    """An item that is not the assistant's."""
    kind = item["type"]
    if kind == "message":
        return Message("user" if item["role"] == "user" else "system", _pieces(item["content"]))
    if kind in _OUTPUTS:
        return Message("tool", _pieces(item["output"]), tool_call_id=item["call_id"])
    if kind in _BUILTIN_OUTPUTS and _has_client_call(item):
        output = item.get("output") or item["status"]
        failure = "failed: " * (item["status"] == "failed" and "output" in item)
        text = failure + (output if isinstance(output, str) else _json(output))
        return Message("tool", (text,), tool_call_id=item["call_id"])
    if kind == "tool_search_output":
        text = f"Tools found: {', '.join(_tool_names(item.get('tools'))) or 'none'}."
        if _has_client_call(item):
            return Message("tool", (text,), tool_call_id=item["call_id"])
        return Message.of("user", text)
    if kind in _COMPACTIONS:
        summary = decode_summary(string_of(item, "encrypted_content"))
        if summary is not None:
            return summary_message(summary)
        return Message.of("user", note("earlier turns", "another server compacted them"))
    return Message.of("user", reader.text(item))


def _has_client_call(item: Item) -> bool:
    return bool(string_of(item, "call_id")) and item.get("execution") != "server"


def _tool_names(tools: object, namespace: str = "") -> list[str]:
    """Only their names, since the tools themselves are offered to the model."""
    names = []
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and (name := string_of(tool, "name")):
            is_namespace = tool.get("type") == "namespace"
            names += _tool_names(tool.get("tools"), name) if is_namespace else [flat_name(namespace, name)]
    return names


def _pieces(content: str | Sequence[Item]) -> tuple[str | Image, ...]:
    if isinstance(content, str):
        return joined([content])
    return joined([part["text"] if "text" in part else Image(part["image_url"]) for part in content])


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
