"""Compaction: the model summarises a conversation, and one item then stands in for it."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from llm_server.accounts.callers import Caller
from llm_server.api.context import RequestContext
from llm_server.api.responses.items import Item, item_id
from llm_server.api.responses.record import Record
from llm_server.api.responses.summaries import encode_summary, summary_message
from llm_server.api.responses.transcript import Transcript, usage_of
from llm_server.api.responses.turn import ResponseTurn
from llm_server.errors import GatewayError
from llm_server.generation import Message, Request, Result, Usage

MAX_SUMMARY_TOKENS = 8192  # and at most a quarter of the context
_MIN_SPLIT_CHARS = 500  # if a message this short does not fit, something else fills the context

_ASK = Message.of(
    "user",
    "The conversation above is about to be replaced by your summary of it. Write that summary, so that "
    "you could carry on from it alone. Give the user's goals and rules, what has been decided, found and "
    "done, and what is left to do. Keep names, numbers and paths exact, and all that an earlier summary "
    "holds. Reply with the summary only.",
)


class Compaction(Struct, frozen=True):
    kept: list[Item]  # word for word
    item: Item  # stands in for the rest
    usage: Usage


def compact(ctx: RequestContext, caller: Caller, turn: ResponseTurn) -> Compaction:
    """`turn` keeps its items."""
    context = ctx.pipeline.resolve(turn.request, caller).model.engines[0].info.context
    messages, instructions = turn.request.messages, int(bool(turn.record["instructions"]))
    summariser = _Summariser(ctx, turn.request, messages[:instructions], context)
    content = encode_summary(summariser.summary("", messages[instructions:]))
    item = {"type": "compaction", "id": item_id("compaction", turn.id, 0), "encrypted_content": content}
    # At about four characters a token, the user's messages take a quarter of the context at most.
    return Compaction(_kept(turn.items(), max_chars=context), item, summariser.usage)


def compaction_object(turn: ResponseTurn, compaction: Compaction) -> Record:
    """The reply of /v1/responses/compact."""
    return {
        "id": turn.id,
        "object": "response.compaction",
        "created_at": turn.record["created_at"],
        "output": [*compaction.kept, compaction.item],
        "usage": usage_of(compaction.usage),
    }


def compaction_response(turn: ResponseTurn, compaction: Compaction) -> Transcript:
    """The response to an input that ends in `compaction_trigger`. Codex demands exactly this one item."""
    transcript = Transcript(turn.record)
    transcript.write_status("created", "in_progress")
    transcript.write_status("in_progress", "in_progress")
    transcript.add_whole(compaction.item)
    transcript.usage = compaction.usage
    turn.replace_items(compaction.kept)
    turn.complete(transcript)
    transcript.write_final_events()
    return transcript


class _Summariser:
    def __init__(
        self, ctx: RequestContext, request: Request, instructions: Sequence[Message], context: int
    ) -> None:
        self._ctx = ctx
        self._instructions = instructions
        self._context = context
        max_tokens = request.max_tokens or min(context // 4, MAX_SUMMARY_TOKENS)
        self._request = structs.replace(
            request, toolset=None, constraint=None, stop=(), max_tokens=max_tokens, keep_all=True
        )
        self.usage = Usage()

    def summary(self, earlier: str, messages: Sequence[Message]) -> str:
        """Of `earlier`, a summary, and the messages after it. What does not fit is read in two halves."""
        halves = _halves(messages)
        try:
            result = self._ask([*[summary_message(earlier)] * bool(earlier), *messages])
        except GatewayError as error:
            if error.code != "context_length_exceeded" or not halves:
                raise
        else:
            choice = result.choices[0]
            lacked_room = choice.finish == "length" and result.usage.prompt_tokens > self._context * 3 // 4
            if not (lacked_room and halves):
                if text := choice.text.strip():
                    return text
                raise GatewayError(
                    502, "engine_error", "The model wrote no summary, so nothing was compacted."
                )
        return self.summary(self.summary(earlier, halves[0]), halves[1])

    def _ask(self, messages: Sequence[Message]) -> Result:
        request = structs.replace(self._request, messages=(*self._instructions, *messages, _ASK))
        with self._ctx.submit(request) as reply:
            result = reply.collect()
        self.usage = Usage(*map(sum, zip(*map(structs.astuple, (self.usage, result.usage)), strict=True)))
        return result


def _halves(messages: Sequence[Message]) -> list[Sequence[Message]]:
    """Empty if the messages cannot be divided."""
    if len(messages) > 1:
        return [messages[: len(messages) // 2], messages[len(messages) // 2 :]]
    if not messages:
        return []
    message = messages[0]
    text = "\n".join([message.text, *[f"{call.name}({call.arguments})" for call in message.tool_calls]])
    if len(text) < _MIN_SPLIT_CHARS:
        return []
    pieces = (text[: len(text) // 2], text[len(text) // 2 :])
    return [[Message.of("assistant" if message.role == "assistant" else "user", each)] for each in pieces]


def _kept(items: Iterable[Item], max_chars: int) -> list[Item]:
    """What stays word for word: instructions, declared tools, and the user's latest texts that fit."""
    kept = []
    for item in reversed([each for each in items if each["type"] in ("message", "additional_tools")]):
        if item["type"] == "message" and item["role"] == "user":
            texts = [part for part in item["content"] if "text" in part]
            chars = sum(len(part["text"]) for part in texts)
            if texts and chars <= max_chars:
                kept.append(item | {"content": texts})
                max_chars -= chars
        elif item.get("role") != "assistant":
            kept.append(item)
    return kept[::-1]
