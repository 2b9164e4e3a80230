"""A conversation in OpenAI's request format, which llama.cpp and vLLM take too."""

from typing import Any

from llm_server.generation import Call, Message, Tool, Toolset

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def conversation(call: Call) -> dict[str, Any]:
    """The fields that shape a chat prompt."""
    body: dict[str, Any] = {"messages": [_message(message) for message in _join_final_replies(call.messages)]}
    if toolset := call.toolset:
        body["tools"] = [tool_entry(tool) for tool in toolset.tools]
        body["tool_choice"] = _tool_choice(toolset)
        body["parallel_tool_calls"] = toolset.parallel
    return body


def with_template_kwargs(body: dict[str, Any], call: Call) -> dict[str, Any]:
    """Add the client's variables to those in `body`. Whether to think stays as the adapter has set it."""
    if call.messages and call.template_kwargs:
        own = body.get("chat_template_kwargs", {})
        thinking = {"enable_thinking": own["enable_thinking"]} if "enable_thinking" in own else {}
        body["chat_template_kwargs"] = own | call.template_kwargs | thinking
    return body


def tool_entry(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": (function | {"strict": True}) if tool.strict else function}


def is_prefill(call: Call) -> bool:
    """Whether the conversation ends in a reply that the model is to continue."""
    return bool(call.messages) and call.messages[-1].role == "assistant" and not call.messages[-1].tool_calls


def _join_final_replies(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Engines refuse a conversation that ends in two assistant messages, so those are joined."""
    start = len(messages)
    while start and messages[start - 1].role == "assistant" and not messages[start - 1].tool_calls:
        start -= 1
    if start >= len(messages) - 1:
        return messages
    return (*messages[:start], Message.of("assistant", "\n\n".join(m.text for m in messages[start:])))


def _tool_choice(toolset: Toolset) -> object:
    return {"type": "function", "function": {"name": toolset.named}} if toolset.named else toolset.choice


def _message(message: Message) -> dict[str, Any]:
    parts = message.parts
    content: object = parts[0] if parts else ""
    if len(parts) > 1 or type(content) is not str:
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.url}}
            for part in parts
        ]
    entry: dict[str, Any] = {"role": message.role, "content": content}
    if message.name:
        entry["name"] = message.name
    if message.reasoning:
        entry["reasoning_content"] = message.reasoning
    if message.tool_call_id:
        entry["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        entry["tool_calls"] = [
            {
                "id": tool_call.id,
                "type": "function",
                "function": {"name": tool_call.name, "arguments": tool_call.arguments},
            }
            for tool_call in message.tool_calls
        ]
    return entry
