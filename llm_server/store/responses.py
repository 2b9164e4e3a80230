"""Stored responses. Each holds only its own items, and keeps the one before it from being erased."""

from collections.abc import Iterator

from llm_server.config import Config
from llm_server.errors import GatewayError, not_found
from llm_server.store.connection import Store
from llm_server.store.records import Lease, Placing, Quota, Records

OVERHEAD = 512  # bytes that Redis takes for a record beside its text


class Responses(Records):
    """Fields: record (the response without its output), input, output, and request while it is active."""

    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(store, config, "resp")
        storage = config.storage
        self._quota = Quota(storage.max_responses, storage.max_response_bytes, storage.max_responses)
        self._seconds = storage.response_ttl_seconds

    def save(self, account: str, id: str, parent: str, driver: str = "", **fields: bytes) -> bool:
        """Returns False if the parent is gone.

        Clients store by default and seldom delete, so a full quota drops the oldest and refuses nothing.
        """
        quota, size = self._quota, OVERHEAD + sum(map(len, fields.values()))
        outcome = self.put(
            Placing(id, account, size, quota, self._seconds, parent, driver, forced=True), **fields
        )
        if outcome == "crowded":
            self.drop_oldest(account, id, quota.count, quota.bytes)
        elif outcome in ("active", "bytes"):
            limit = "max_responses" if outcome == "active" else "max_response_bytes"
            message = f"This account's unfinished background responses fill its quota ({limit})."
            raise GatewayError(429, "storage_quota_exceeded", message, retry_after=5)
        return outcome != "parent"

    def append(self, lease: Lease, events: bytes) -> None:
        self.amend(lease, {}, len(events), events=events)

    def finish(self, lease: Lease, account: str, events: bytes, record: bytes, output: bytes) -> None:
        fields = {"record": record, "output": output}
        stored = self.amend(lease, fields, len(events) + len(output), events=events, keep=self._seconds)
        if stored > self._quota.bytes:
            self.drop_oldest(account, lease.id, self._quota.count, self._quota.bytes)

    def events(self, id: str, start: int = 0) -> tuple[list[bytes], bool]:
        """A background response's runs of events from the `start`th on, and whether more may come."""
        names = self.store.names
        with self.store.redis.pipeline() as pipe:
            pipe.lrange(names.response_events + id, start, -1)
            pipe.hexists(names.response + id, "driver")
            runs, active = pipe.execute()
        return runs, active

    def started(self, id: str) -> bool:
        return bool(self.store.redis.exists(self.store.names.response_events + id))

    def chain(self, id: str) -> Iterator[bytes]:
        """The lists of items of a conversation, from the output of this response back to the first input."""
        while id:
            row = self.store.run("response_chain", id)
            if row is None:
                raise not_found(
                    f"The earlier response {id!r}", "previous_response_id", "previous_response_not_found"
                )
            for given, made in zip(row[1::2], row[2::2], strict=True):
                yield from (made, given)
            id = row[0].decode()
