"""Turns a request's messages into the call that an engine is sent, in either format."""

from collections.abc import Sequence

from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, Image, Message, Request
from llm_server.prompt import instruct
from llm_server.prompt.target import Target
from llm_server.prompt.tools import call_constraint, describe_tools, flatten, with_description
from llm_server.prompt.turns import runs_merged


class Renderer:
    """Holds what is the same however many of the request's messages are kept."""

    def __init__(self, request: Request, target: Target) -> None:
        if target.lacks_template:
            raise GatewayError(
                400,
                "no_chat_template",
                'This model is set to prompt_format = "chat_template", but an engine of it has no chat '
                'template. Its operator can set "auto" or "instruct"; raw completions work as it is.',
                param="model",
            )
        self._request = request
        self._target = target
        self._constraint = request.constraint
        self._description = ""
        self._native = self.described = None
        toolset = request.toolset
        # No engine holds a reply to a form and to its own tool calls at once; a described call can.
        self._plain = not target.native_tools or bool(
            toolset and toolset.choice != "none" and request.constraint
        )
        if toolset and not self._plain:
            self._native = target.escaper.toolset(toolset)
        elif toolset:
            self.described = toolset
            self._description = describe_tools(target.escaper.toolset(toolset))
            self._constraint = call_constraint(toolset, request.constraint)
        self._stop = engine_stops(request, target.instruct)

    def __call__(self, messages: Sequence[Message]) -> Call:
        target, request = self._target, self._request
        messages = target.escaper.messages(messages)
        # Chat pages send the empty place of the reply along, and llama.cpp then writes its role as text.
        while len(messages) > 1 and _is_blank_reply(messages[-1]):
            messages.pop()
        if self._plain and (self.described or any(m.tool_calls or m.role == "tool" for m in messages)):
            # Results become user turns, and templates with no tools often insist that turns alternate.
            messages = runs_merged(flatten(messages, remind=bool(self._description)), "user")
        if self._description:
            messages = with_description(messages, self._description)
        if target.system_prompt:
            messages.insert(0, Message.of("system", target.system_prompt))
        if target.instruct and any(isinstance(part, Image) for m in messages for part in m.parts):
            raise unsupported("messages", "this model's prompts are plain text, which cannot hold an image")
        return Call(
            messages=() if target.instruct else tuple(runs_merged(messages, "system")),
            prompt=instruct.write(messages, continues=request.continues) if target.instruct else "",
            stop=self._stop,
            sampling=request.sampling,
            logprobs=request.logprobs,
            constraint=self._constraint,
            toolset=self._native,
            reasoning_effort=request.reasoning_effort,
        )


def engine_stops(request: Request, in_instruct: bool) -> tuple[str, ...]:
    """An engine would stop inside a tool call or a constrained reply too, so then it gets none."""
    if request.constraint or (request.toolset and request.toolset.choice != "none"):
        return ()
    return request.stop + instruct.ENGINE_STOPS if in_instruct else request.stop


def _is_blank_reply(message: Message) -> bool:
    return message.role == "assistant" and not (message.parts or message.tool_calls)
