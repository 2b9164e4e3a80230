"""Making a key again when the reply that held its secret was lost, without leaving two."""

from typing import Annotated

from msgspec import Meta

from llm_server.accounts.keys import Accounts, KeyRecord, digest
from llm_server.store.connection import Store

Attempt = Annotated[str, Meta(max_length=100)]  # the client's random name for all its tries at one key
TTL_SECONDS = 3600


def superseded_keys(store: Store, maker: str, attempt: str, made: KeyRecord, began: float) -> list[KeyRecord]:
    """The keys to revoke: all of this attempt but that of the try that `began` last, which is awaited."""
    if not attempt:
        return []
    name = store.names.key_attempts + digest(f"{maker}\n{attempt}")
    with store.redis.pipeline() as pipe:
        pipe.zadd(name, {made.id: began}).expire(name, TTL_SECONDS).zrange(name, 0, -2)
        return Accounts(store).keys(pipe.execute()[-1])
