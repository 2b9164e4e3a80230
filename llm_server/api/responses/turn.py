"""One turn of a conversation: loads its history, builds the request, and stores the response."""

import io
import math
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec
from msgspec.json import encode

from llm_server.accounts.callers import Caller
from llm_server.api.fields.content import ContentReader
from llm_server.api.fields.reading import enumerate_yielding
from llm_server.api.responses.items import Item, is_compaction_trigger, items_of, origin_of
from llm_server.api.responses.messages import messages_of
from llm_server.api.responses.record import Record, record_of
from llm_server.api.responses.request import ResponseBody, response_request
from llm_server.api.responses.tools import DeclaredTools
from llm_server.api.responses.transcript import Transcript
from llm_server.errors import GatewayError, invalid, not_found, unsupported
from llm_server.generation import Done, Event, compact
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.reply import Reply
from llm_server.pipeline.resolving import check_messages
from llm_server.records.responses import Responses
from llm_server.usage.ids import response_digits

decode_items = msgspec.json.Decoder(list[Item]).decode
_split_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_item = msgspec.json.Decoder(Item).decode


class ResponseTurn:
    def __init__(
        self,
        pipeline: Pipeline,
        caller: Caller,
        body: ResponseBody,
        request_id: str,
        *,
        keeps_items: bool = False,
    ) -> None:
        config, sent = pipeline.config, body.given_items
        check_messages(len(sent), config.limits, "input")  # before the work of translating them
        self._store = Responses(pipeline.store, config)
        self.id = self._store.new_id(response_digits(request_id))
        self.stored = not caller.anonymous if body.store is None else body.store
        if caller.anonymous and (self.stored or body.background or body.previous_response_id):
            raise GatewayError(401, "missing_api_key", "Storing responses needs an API key.")
        if body.background and not self.stored:
            raise invalid("A background response must be stored, so 'store' cannot be false.", "store")
        self.compacts = bool(sent) and is_compaction_trigger(sent[-1])
        if body.background and self.compacts:
            raise unsupported("background", "a conversation is compacted only while its client waits")
        self._account = caller.account.name
        self._parent = body.previous_response_id
        self._max_bytes = config.limits.max_body_bytes
        self._fetched = 0
        self._referenced: dict[tuple[str, bool], dict[str, Item]] = {}
        self._used: set[str] = set()

        tools, reader = DeclaredTools(body.tools), ContentReader(self._account)
        # Items are kept as JSON and decoded one at a time: as dicts, short ones take 30 times their size.
        self._earlier = self._history() if self._parent else []
        self._given = b"[]"  # the given items, as a JSON array
        earlier = (_decode_item(item) for _, item in enumerate_yielding(self._earlier))
        given = items_of(sent, self.id, self._look_up, reader)
        keeps_items = keeps_items or self.stored or self.compacts
        items = chain(earlier, self._noted(given) if keeps_items else given)
        messages = messages_of(tools.noting(items), body.instructions, reader)
        self.request = response_request(body, messages, tools)
        self.record = record_of(body, self.id, self.request, tools.offered, self.stored)
        if self.stored and self._fetched + len(self._given) > (most := config.storage.max_response_bytes):
            message = f"The conversation is too large to store: max_response_bytes is {most}."
            raise GatewayError(413, "storage_quota_exceeded", f"{message} Set 'store' to false.")

    def items(self) -> Iterator[Item]:
        """Those of the whole conversation, if the turn is stored or keeps its items."""
        return (
            _decode_item(item) for _, item in enumerate_yielding(self._earlier + _split_items(self._given))
        )

    def replace_items(self, items: list[Item]) -> None:
        """Store these as the whole conversation so far."""
        self._parent, self._earlier, self._given = "", [], encode(items)

    def answer(self, reply: Reply) -> Record:
        """Wait for the reply, and return the whole response object."""
        transcript = Transcript(self.record | {"model": reply.model}, after=math.inf)
        for events in reply.batches():
            if isinstance(events, list):
                transcript.add(compact(events))
        self.complete(transcript)
        return transcript.response

    def complete(self, transcript: Transcript) -> None:
        transcript.complete()
        if self.stored:
            self.save(record=encode(transcript.record), output=encode(transcript.output))

    def save(self, driver: str = "", **fields: bytes) -> None:
        given = self._given
        if not self._store.save(self._account, self.id, self._parent, driver, input=given, **fields):
            # The previous response was deleted meanwhile, so store the whole conversation in this one.
            whole = encode(self._earlier + _split_items(given))
            self._store.save(self._account, self.id, "", driver, input=whole, **fields)

    def _noted(self, items: Iterable[Item]) -> Iterator[Item]:
        array = io.BytesIO()  # unlike a bytearray, it becomes bytes without a copy
        array.write(b"[")
        for index, item in enumerate(items):
            array.write(b"," + encode(item) if index else encode(item))
            yield item
        array.write(b"]")
        self._given = array.getvalue()

    def _history(self) -> list[msgspec.Raw]:
        param = "previous_response_id"
        row = self._store.get(self._account, self._parent, "driver")
        if row is None:
            raise not_found(f"The response {self._parent[:100]!r}", param, "previous_response_not_found")
        if row[0]:
            raise invalid("The previous response has not finished yet.", param)
        lists = [_split_items(self._within_limit(items, param)) for items in self._store.chain(self._parent)]
        return [item for _, items in enumerate_yielding(lists[::-1]) for item in items]

    def _look_up(self, id: str, param: str) -> Item | None:
        response, is_given = origin_of(id)
        if (response, is_given) not in self._referenced:
            row = self._store.get(self._account, response, "input" if is_given else "output")
            items = decode_items(self._within_limit(row[0], param)) if row else []
            self._referenced[response, is_given] = {item["id"]: item for item in items}
        item = self._referenced[response, is_given].get(id)
        if item and id in self._used:
            self._within_limit(encode(item), param)
        self._used.add(id)
        return item

    def _within_limit(self, items: bytes, param: str) -> bytes:
        """Count stored items that a request loads against max_body_bytes, as if it had sent them."""
        self._fetched += len(items)
        if self._fetched > self._max_bytes:
            problem = (
                f"The stored conversation has outgrown the limit (max_body_bytes) of {self._max_bytes} bytes."
            )
            raise invalid(f"{problem} Start a new one.", param, "conversation_too_large")
        return items


class TurnEvents:
    """The streaming.Encoder of a response whose client waits for it."""

    def __init__(self, turn: ResponseTurn, model: str) -> None:
        self._turn = turn
        self._transcript = Transcript(turn.record | {"model": model})

    def start(self) -> bytes:
        self._transcript.write_status("created", "in_progress")
        self._transcript.write_status("in_progress", "in_progress")
        return self._transcript.frames()

    def event(self, event: Event) -> bytes:
        self._transcript.add((event,))
        if isinstance(event, Done):
            # Store the response before its last event, after which a client may use it as
            # previous_response_id.
            self._turn.complete(self._transcript)
            self._transcript.write_final_events()
        return self._transcript.frames()

    def fail(self, error: GatewayError) -> bytes:
        self._transcript.fail(error)
        self._transcript.write_final_events(error)
        return self._transcript.frames()
