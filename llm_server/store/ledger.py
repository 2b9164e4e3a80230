"""One entry for each request that has ended. The step that ends a request also writes its entry."""

from typing import Literal

from msgspec import Struct


class Entry(Struct, frozen=True, array_like=True):
    """`record` in lua/_ledger.lua writes these fields in this order. Times are in milliseconds.

    The token counts are those of the reply's usage. With `cache` "hit" or "shared" they cost no engine
    work, and `engine_ms` is the time that was saved.
    """

    request: str
    at: int
    account: str  # empty if the caller was not recognised
    key: str
    model: str  # empty unless it is a configured model
    status: int  # 499: the client left
    code: str = ""
    cache: Literal["hit", "shared", "miss", "bypass", ""] = ""  # empty if it was refused
    wait_ms: int = 0
    first_token_ms: int = -1  # from admission; -1 if none came
    total_ms: int = 0
    engine_ms: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    prefill_ms: int = 0  # from taking a slot to the first token
    reuse: Literal["saved", "document", ""] = ""  # where cached_tokens came from, if not from the slot
    backend: str = ""
