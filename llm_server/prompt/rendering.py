"""Turns a request's messages into the call that an engine is sent, in either format."""

from collections.abc import Sequence

import msgspec

from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, Escapes, Image, Message, Request
from llm_server.prompt import instruct
from llm_server.prompt.counting import contents
from llm_server.prompt.escaping import BREAK
from llm_server.prompt.target import Target
from llm_server.prompt.tools import call_constraint, describe_tools, escape_markers, flatten, with_description
from llm_server.prompt.turns import runs_merged


class Renderer:
    """Renders any selection of a request's messages. Tools and stop strings are prepared only once."""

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
        # No engine combines a constraint with native tools, so then the tools are described in the prompt.
        self._plain = not target.native_tools or bool(
            toolset and toolset.choice != "none" and request.constraint
        )
        if toolset and not self._plain:
            self._native = target.escaper.toolset(toolset)
        elif toolset:
            self.described = toolset
            self._description = describe_tools(target.escaper.toolset(toolset))
            self._constraint = call_constraint(toolset, request.constraint)
        # The engine would find a stop string's zero-width space in a break, which the client never gets.
        self._stop = tuple([stop for stop in engine_stops(request, target.instruct) if BREAK not in stop])
        self._template_kwargs = request.template_kwargs and msgspec.json.decode(
            target.escaper.json(msgspec.json.encode(request.template_kwargs).decode())
        )

    def __call__(self, messages: Sequence[Message]) -> Call:
        target, request = self._target, self._request
        if request.document_cache:  # The first message is its documents, whose framing began their escaping.
            documents = Message.of("system", target.escaper.markers(messages[0].text))
            messages = [documents, *target.escaper.messages(messages[1:])]
        else:
            messages = target.escaper.messages(messages)
        # Drop the empty assistant message that chat UIs append: llama.cpp would write its role as text.
        while len(messages) > 1 and _is_blank_reply(messages[-1]):
            messages.pop()
        if self._plain and (self.described or any(m.tool_calls or m.role == "tool" for m in messages)):
            # Results become user turns, and templates with no tools often insist that turns alternate.
            messages = runs_merged(flatten(messages, remind=bool(self._description)), "user")
        if self._description:
            messages = with_description(messages, self._description)
        if target.system_prompt:
            messages.insert(0, Message.of("system", target.escaper.own_breaks(target.system_prompt)))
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
            template_kwargs=self._template_kwargs,
            continues=request.continues and not target.instruct and messages[-1].role == "assistant",
        )

    def escapes(self, call: Call) -> Escapes | None:
        """What has to be taken out of the reply to a call that this renderer made."""
        texts = contents(call)[0]
        if call.toolset and call.toolset.choice == "required":
            # An adapter whose engine cannot require a call describes the tools itself, with these breaks.
            texts = list(map(escape_markers, texts))
        return self._target.escaper.found_in(texts)


def engine_stops(request: Request, in_instruct: bool) -> tuple[str, ...]:
    """The engine's stop strings: none with tools or a constraint, since it would stop inside them too."""
    if request.constraint or (request.toolset and request.toolset.choice != "none"):
        return ()
    return request.stop + instruct.ENGINE_STOPS if in_instruct else request.stop


def _is_blank_reply(message: Message) -> bool:
    return message.role == "assistant" and not (message.parts or message.tool_calls)
