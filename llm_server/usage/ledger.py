"""One entry for each request that has ended. The step that ends a request also writes its entry."""

from typing import Literal

from msgspec import Struct

MAX_NAME_CHARS = 200  # of a name that the client chose, such as a model's


class LedgerEntry(Struct, frozen=True, array_like=True):
    """`record` in lua/lib/ledger.lua writes these fields in this order, so new ones go at the end.

    Times are in milliseconds. No field holds the text of a prompt or a reply.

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
    total_ms: int = 0  # from the request's arrival
    engine_ms: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    prefill_ms: int = 0  # from taking a slot to the first token
    reuse: Literal["saved", "document", ""] = ""  # what cached_tokens were of, if not just of the slot
    backend: str = ""
    asked_model: str = ""  # as the client named it; empty if that is `model`
    message: str = ""  # the error's
    param: str = ""  # the field at fault
    reason: str = ""  # the cause behind the message, such as the engine's own words
    route: str = ""  # method and path, if a web process wrote the entry
    # False: it is only a record, and adds to no figure. It may be a second entry for a request that the
    # scheduler has counted, and that then failed in the web process.
    counted: bool = True
    ignored_fields: str = ""  # as in the header x-ignored-fields
    pauses: int = 0  # how often its job gave up or lost its slot, and went on later
    paused_ms: int = 0
    resume_ms: int = 0  # the engine time that pausing cost, which is part of `engine_ms`

    @property
    def stray(self) -> bool:
        """Whether it is something other than an account's request for work: a wrong key or path, or a GET."""
        return not self.account or bool(self.route and not self.route.startswith("POST "))
