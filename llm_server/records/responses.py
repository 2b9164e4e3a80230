"""Stored responses. Each holds only its own items, and keeps the one before it from being erased."""

from collections.abc import Iterator

from msgspec import Struct

from llm_server.config import Config
from llm_server.errors import GatewayError, not_found
from llm_server.records.base import NewRecord, Quota, RecordLease, Records
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script

OVERHEAD = 512  # bytes that Redis takes for a record beside its text


class _TurnItems(Struct):
    input: Blob
    output: Blob


class _ChainPage(Struct):
    missing: bool = False
    turns: tuple[_TurnItems, ...] = ()
    large_id: str = ""
    next_id: str = ""


_RESPONSE_CHAIN = Script("records/lua/response_chain.lua", _ChainPage)


class Responses(Records):
    """Fields: record (the response without its output), input, output, and request while it is active."""

    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(store, config, "resp")
        storage = config.storage
        self._quota = Quota(storage.max_responses, storage.max_response_bytes, storage.max_responses)
        self._ttl_seconds = storage.response_ttl_seconds

    def save(self, account: str, id: str, parent: str, lease_token: str = "", **fields: bytes) -> bool:
        """Returns False if the parent is gone.

        Clients store by default and seldom delete, so a full quota drops the oldest and refuses nothing.
        """
        quota, size = self._quota, OVERHEAD + sum(map(len, fields.values()))
        new = NewRecord(
            id, account, size, quota, self._ttl_seconds, parent, lease_token, may_exceed_quota=True
        )
        outcome = self.put(new, **fields)
        if outcome == "stored_over_quota":
            self.drop_oldest(account, id, quota.count, quota.bytes)
        elif outcome in ("too_many_active", "too_many_bytes"):
            limit = "max_responses" if outcome == "too_many_active" else "max_response_bytes"
            message = f"This account's unfinished background responses fill its quota ({limit})."
            raise GatewayError(429, "storage_quota_exceeded", message, retry_after=5)
        return outcome != "parent_missing"

    def append(self, lease: RecordLease, events: bytes) -> None:
        self.update(lease, {}, len(events), events=events)

    def finish(self, lease: RecordLease, account: str, events: bytes, record: bytes, output: bytes) -> None:
        fields = {"record": record, "output": output}
        stored = self.update(
            lease, fields, len(events) + len(output), events=events, finish_ttl_seconds=self._ttl_seconds
        )
        if stored > self._quota.bytes:
            self.drop_oldest(account, lease.id, self._quota.count, self._quota.bytes)

    def events(self, id: str, start: int = 0) -> tuple[list[bytes], bool]:
        """A background response's chunks of events from index `start` on, and whether more may come."""
        names = self.store.names
        with self.store.redis.pipeline() as pipe:
            pipe.lrange(names.response_events + id, start, -1)
            pipe.hexists(names.response + id, "driver")
            chunks, active = pipe.execute()
        return chunks, active

    def started(self, id: str) -> bool:
        return bool(self.store.redis.exists(self.store.names.response_events + id))

    def chain(self, id: str) -> Iterator[bytes]:
        """The lists of items of a conversation, from the output of this response back to the first input."""
        while id:
            page = self.store.call(_RESPONSE_CHAIN, id=id)
            large = self.read(page.large_id, "output", "input") if page.large_id else []
            if page.missing or (large and not large[1]):
                raise not_found(
                    f"The earlier response {id!r}", "previous_response_id", "previous_response_not_found"
                )
            for turn in page.turns:
                yield from (turn.output, turn.input)
            yield from large
            id = page.next_id
