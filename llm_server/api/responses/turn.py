"""One turn of a conversation: from a request and what is stored, to a response and its storing."""

import math
from itertools import chain

import msgspec
from msgspec.json import encode

from llm_server.api.fields.reading import paced
from llm_server.api.responses.items import Item, items_of, origin_of
from llm_server.api.responses.request import Record, ResponseBody, record_of, response_request
from llm_server.api.responses.tools import described
from llm_server.api.responses.transcript import Transcript
from llm_server.errors import GatewayError, invalid, not_found
from llm_server.generation import Done, Event, compact
from llm_server.pipeline import Pipeline
from llm_server.reply import Reply
from llm_server.store.callers import Caller
from llm_server.store.responses import Responses

decode_items = msgspec.json.Decoder(list[Item]).decode


class Turn:
    def __init__(self, pipeline: Pipeline, caller: Caller, body: ResponseBody) -> None:
        config = pipeline.config
        self._store = Responses(pipeline.store, config)
        self.id = self._store.new_id()
        self.stored = not caller.anonymous if body.store is None else body.store
        if caller.anonymous and (self.stored or body.background or body.previous_response_id):
            raise GatewayError(401, "missing_api_key", "Storing responses needs an API key.")
        if body.background and not self.stored:
            raise invalid("A background response must be stored, so 'store' cannot be false.", "store")
        self._account = caller.account.name
        self._parent = body.previous_response_id
        self._most = config.limits.max_body_bytes
        self._fetched = 0
        self._referenced: dict[tuple[str, bool], dict[str, Item]] = {}
        self._used: set[str] = set()

        tools = described(body.tools)
        self._items = items_of(body.given_items, self.id, self._look_up)
        self._earlier = self._history() if self._parent else []
        self.request = response_request(body, self._earlier + self._items, tools)
        self.record = record_of(body, self.id, self.request, tools, self.stored)
        self._input = encode(self._items) if self.stored else b""
        if self.stored and self._fetched + len(self._input) > (most := config.storage.max_response_bytes):
            message = f"The conversation is too large to store: max_response_bytes is {most}."
            raise GatewayError(413, "storage_quota_exceeded", f"{message} Set 'store' to false.")

    def answer(self, reply: Reply) -> Record:
        """The whole response."""
        transcript = Transcript(self.record | {"model": reply.model}, after=math.inf)
        transcript.add(compact(chain(*[run for run in reply.batches() if isinstance(run, list)])))
        self.complete(transcript)
        return transcript.response

    def complete(self, transcript: Transcript) -> None:
        transcript.complete()
        if self.stored:
            self.save(record=encode(transcript.record), output=encode(transcript.output))

    def save(self, driver: str = "", **fields: bytes) -> None:
        if not self._store.save(self._account, self.id, self._parent, driver, input=self._input, **fields):
            # The response before it was erased meanwhile, so this one carries the conversation.
            whole = encode(self._earlier + self._items)
            self._store.save(self._account, self.id, "", driver, input=whole, **fields)

    def _history(self) -> list[Item]:
        param = "previous_response_id"
        row = self._store.get(self._account, self._parent, "driver")
        if row is None:
            raise not_found(f"The response {self._parent[:100]!r}", param, "previous_response_not_found")
        if row[0]:
            raise invalid("The previous response has not finished yet.", param)
        lists = [decode_items(self._counted(items, param)) for items in self._store.chain(self._parent)]
        return [item for _, items in paced(lists[::-1]) for item in items]

    def _look_up(self, id: str, param: str) -> Item:
        response, is_given = origin_of(id)
        if (response, is_given) not in self._referenced:
            row = self._store.get(self._account, response, "input" if is_given else "output")
            items = decode_items(self._counted(row[0], param)) if row else []
            self._referenced[response, is_given] = {item["id"]: item for item in items}
        if not (item := self._referenced[response, is_given].get(id)):
            raise not_found(f"The stored item {id[:100]!r}", param)
        if id in self._used:
            self._counted(encode(item), param)
        self._used.add(id)
        return item

    def _counted(self, items: bytes, param: str) -> bytes:
        """What a request takes from storage has the same limit as what it could send."""
        self._fetched += len(items)
        if self._fetched > self._most:
            problem = (
                f"The stored conversation has outgrown the limit (max_body_bytes) of {self._most} bytes."
            )
            raise invalid(f"{problem} Start a new one.", param, "conversation_too_large")
        return items


class TurnEvents:
    """The streaming.Encoder of a response whose client waits for it."""

    def __init__(self, turn: Turn, model: str) -> None:
        self._turn = turn
        self._transcript = Transcript(turn.record | {"model": model})

    def start(self) -> bytes:
        self._transcript.announce("created", "in_progress")
        self._transcript.announce("in_progress", "in_progress")
        return self._transcript.frames()

    def event(self, event: Event) -> bytes:
        self._transcript.add((event,))
        if isinstance(event, Done):
            # It is stored before its last event, which is when a client may follow on from it.
            self._turn.complete(self._transcript)
            self._transcript.sign_off()
        return self._transcript.frames()

    def fail(self, error: GatewayError) -> bytes:
        self._transcript.fail(error)
        self._transcript.sign_off(error)
        return self._transcript.frames()
