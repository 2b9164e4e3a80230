"""The headers that tell a client of its limits and its wait."""

import math
from urllib.parse import quote

from llm_server.accounts.callers import Caller
from llm_server.pipeline.reply import Reply

Headers = list[tuple[str, str]]

EXPOSED = ", ".join(
    ["x-request-id", "x-cache", "x-trimmed-messages", "x-queue-position", "x-queue-estimated-wait"]
    + [
        f"x-ratelimit-{what}-{of}"
        for of in ("requests", "tokens")
        for what in ("limit", "remaining", "reset")
    ]
    + ["x-ignored-fields", "x-fallback-model", "retry-after", "retry-after-ms", "x-should-retry"]
)


def limit_and_wait_headers(caller: Caller, reply: Reply | None, newcomer_wait_ms: int) -> Headers:
    """A limit that the tier does not have gets no limit or remaining header."""
    tier = caller.tier
    ahead, wait_ms = 0, newcomer_wait_ms
    headers = []
    if reply:
        admitted = reply.admitted
        ahead, wait_ms = admitted.ahead, admitted.wait_ms
        headers += [("x-cache", admitted.cache), ("x-trimmed-messages", str(reply.trimmed))]
        if reply.is_fallback:
            headers.append(("x-fallback-model", quote(reply.model, safe="/:")))
        if reply.ignored_fields:
            headers.append(("x-ignored-fields", reply.ignored_fields))
    headers += [
        ("x-queue-position", str(ahead)),
        ("x-queue-estimated-wait", f"{wait_ms / 1000:.12g}"),
        ("x-ratelimit-reset-requests", duration(max(wait_ms / 1000, caller.next_request_seconds))),
        ("x-ratelimit-reset-tokens", duration(caller.token_debt * 60 / (tier.tokens_per_minute or 1))),
    ]
    for kind, limit, debt in (
        ("requests", tier.requests_per_minute, caller.request_debt),
        ("tokens", tier.tokens_per_minute, caller.token_debt),
    ):
        if limit:
            headers += [
                (f"x-ratelimit-limit-{kind}", str(limit)),
                (f"x-ratelimit-remaining-{kind}", str(max(0, math.floor(limit - debt)))),
            ]
    return headers


def duration(seconds: float) -> str:
    """As OpenAI writes them: 12ms, 1.5s, 6m0s."""
    ms = math.ceil(seconds * 1000 - 0.0005)
    if ms < 1000:
        return f"{ms}ms" if ms else "0s"
    minutes, ms = divmod(ms, 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{f'{hours}h' if hours else ''}{f'{minutes}m' if hours or minutes else ''}{ms / 1000:g}s"
