"""A chat that takes the same way as any other request, and says what its engine was given."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from flask import Response
from msgspec import Meta, Struct, structs

from llm_server.admin.access import guarded, operator, record
from llm_server.api import streaming
from llm_server.api.context import RequestContext, current
from llm_server.errors import GatewayError
from llm_server.generation import Done, Event, Finish, Message, Reasoning, Request, Sampling, Text
from llm_server.pipeline.catalog import Model
from llm_server.pipeline.reply import Reply
from llm_server.prompt.prepare import Prepared
from llm_server.prompt.target import target_of

blueprint = guarded("playground")


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str


class Chat(Struct):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=2000)]
    model: str = ""
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=10**7)] | None = None


class Prompt(Struct, tag="prompt"):
    text: str | None  # None if the engine applies a template that it does not show
    messages: list[dict[str, str]]  # as sent to the engine's chat route; none for its raw route
    trimmed: list[int]  # which of the chat's messages were left out, counted from 0
    context: int


@blueprint.post("/playground")
def chat() -> Response:
    ctx = current()
    ctx.caller = structs.replace(ctx.pipeline.callers.by_account(operator().account), key=operator())
    return stream_chat(
        ctx, shows_prompt=True, admitted=lambda reply: record("playground", reply.name, ctx.id)
    )


def stream_chat(
    ctx: RequestContext, *, shows_prompt: bool, admitted: Callable[[Reply], None] | None = None
) -> Response:
    """The prompt holds the model's system prompt, so only operators are shown it."""
    asked = ctx.body(Chat)
    request = Request(
        asked.model,
        tuple(Message.of(turn.role, turn.content) for turn in asked.messages),
        max_tokens=asked.max_tokens,
        sampling=Sampling(temperature=asked.temperature),
    )
    if shows_prompt and ctx.caller:  # only a model that has run can show its prompt
        ctx.pipeline.resolve(request, ctx.caller)
    reply = ctx.submit(request, stream=True, keeps_prompt=shows_prompt)
    if admitted:
        admitted(reply)
    model = ctx.pipeline.catalog.known(reply.name) if shows_prompt else None
    return streaming.stream(ctx, reply, _Encoder(request, model, reply))


class _Encoder:
    def __init__(self, request: Request, model: Model | None, reply: Reply) -> None:
        """Without `model`, the prompt is not described."""
        self._request = request
        self._model = model
        self._reply = reply
        self._described: Prepared | None = None
        self._finish = ""

    def start(self) -> bytes:
        return self._prompt_if_new()

    def event(self, event: Event) -> bytes:
        frame = self._prompt_if_new()
        if isinstance(event, Text | Reasoning):
            frame += _frame({"type": type(event).__name__.lower(), "text": event.text})
        elif isinstance(event, Finish):
            self._finish = event.reason
        elif isinstance(event, Done):
            ending = {"finish_reason": self._finish, "cache": self._reply.admitted.cache}
            frame += _frame({"type": "done", **ending, **structs.asdict(event.usage)})
        return frame

    def fail(self, error: GatewayError) -> bytes:
        return _frame({"type": "error", "code": error.code, "message": error.message})

    def _prompt_if_new(self) -> bytes:
        """An engine that cannot count may send a prompt back, and it is then cut further."""
        prepared, model = self._reply.prepared, self._model
        if model is None or prepared is None or prepared is self._described:
            return b""
        self._described = prepared
        call, text = prepared.work.calls[0], None
        for engine in model.askable(model.engines):
            # If no engine answers, the messages still show.
            with suppress(GatewayError), model.unless_down(engine):
                text = engine.backend.render(call, engine.info)
                break
        messages = [{"role": message.role, "content": message.text} for message in call.messages]
        context = target_of(model.config, model.infos).context
        kept = set(map(id, prepared.kept))
        trimmed = [index for index, message in enumerate(self._request.messages) if id(message) not in kept]
        return _frame(Prompt(text, messages, trimmed, context))


def _frame(event: object) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(event)
