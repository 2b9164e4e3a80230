"""A chat that takes the same way as any other request, and says what its engine was given."""

from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from flask import Response
from msgspec import Meta, Struct, structs

from llm_server.admin.access import guarded, operator, record
from llm_server.api import streaming
from llm_server.api.exchange import current
from llm_server.catalog import Model
from llm_server.errors import GatewayError
from llm_server.generation import Done, Event, Finish, Message, Reasoning, Request, Sampling, Text
from llm_server.pipeline import Pipeline
from llm_server.prompt.counting import byte_length
from llm_server.prompt.normalising import normalise
from llm_server.prompt.outline import Outline
from llm_server.prompt.target import target_of
from llm_server.reply import SQUEEZES, Reply
from llm_server.store.callers import Caller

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
    exchange = current()
    pipeline, asked = exchange.pipeline, exchange.body(Chat)
    caller = exchange.caller = structs.replace(
        pipeline.callers.by_account(operator().account), key=operator()
    )
    request = Request(
        asked.model,
        tuple(Message.of(turn.role, turn.content) for turn in asked.messages),
        max_tokens=asked.max_tokens,
        sampling=Sampling(temperature=asked.temperature),
    )
    reply = exchange.submit(request, stream=True)
    record("playground", reply.name, exchange.id)
    return streaming.stream(exchange, reply, _Encoder(pipeline, request, caller, reply))


class _Encoder:
    def __init__(self, pipeline: Pipeline, request: Request, caller: Caller, reply: Reply) -> None:
        self._pipeline = pipeline
        self._request = request
        self._caller = caller
        self._reply = reply
        self._described: int | None = None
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
        if self._described == self._reply.trimmed:
            return b""
        self._described = self._reply.trimmed
        request, model = self._pipeline.resolve(self._request, self._caller)
        for squeeze in range(SQUEEZES + 1):
            prepared = self._pipeline.prepare(request, model, self._caller, squeeze)
            if prepared.trimmed >= self._described:
                break
        call, engine, text = prepared.work.calls[0], model.engines[0], None
        with suppress(GatewayError):  # the reply may come from another engine, and the messages still show
            text = engine.backend.render(call, engine.info)
        messages = [{"role": message.role, "content": message.text} for message in call.messages]
        context = target_of(model.config, model.infos).context
        return _frame(Prompt(text, messages, self._left_out(model, prepared.trimmed), context))

    def _left_out(self, model: Model, trimmed: int) -> list[int]:
        """Each cut keeps fewer messages than the one before, so their number tells which cut it was."""
        kept = normalise(self._request.messages, self._pipeline.config.cache)
        if trimmed:
            target, count = target_of(model.config, model.infos), len(kept) - trimmed
            fixed = byte_length(target.system_prompt) // 4 + target.template_tokens
            outline = Outline(kept, fixed, target.context)
            cuts = map(outline.keep, range(outline.last + 1))
            kept = next((cut for cut in cuts if len(cut) <= count), kept)
        identities = set(map(id, kept))
        return [index for index, each in enumerate(self._request.messages) if id(each) not in identities]


def _frame(event: object) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(event)
