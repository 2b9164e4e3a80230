"""The headers that tell a client of its limits and its wait."""

import math

from llm_server.reply import Reply
from llm_server.store.callers import Caller

Headers = list[tuple[str, str]]

EXPOSED = ", ".join(
    ["x-request-id", "x-cache", "x-trimmed-messages", "x-queue-position", "x-queue-estimated-wait"]
    + [
        f"x-ratelimit-{what}-{of}"
        for of in ("requests", "tokens")
        for what in ("limit", "remaining", "reset")
    ]
    + ["retry-after", "retry-after-ms", "x-should-retry"]
)


def standing(caller: Caller, reply: Reply | None, newcomer_wait_ms: int) -> Headers:
    """A limit that the tier does not have gets no limit or remaining header."""
    tier = caller.tier
    ahead, wait_ms, token_debt = 0, newcomer_wait_ms, caller.token_debt
    headers = []
    if reply:
        admitted = reply.admitted
        ahead, wait_ms = admitted.ahead, admitted.wait_ms
        headers += [("x-cache", admitted.cache), ("x-trimmed-messages", str(reply.trimmed))]
    headers += [
        ("x-queue-position", str(ahead)),
        ("x-queue-estimated-wait", f"{wait_ms / 1000:.12g}"),
        ("x-ratelimit-reset-requests", duration(max(wait_ms / 1000, caller.next_request_seconds))),
        ("x-ratelimit-reset-tokens", duration(token_debt * 60 / (tier.tokens_per_minute or 1))),
    ]
    if limit := tier.requests_per_minute:
        headers += [
            ("x-ratelimit-limit-requests", str(limit)),
            ("x-ratelimit-remaining-requests", str(max(0, int(limit - caller.request_debt)))),
        ]
    if limit := tier.tokens_per_minute:
        headers += [
            ("x-ratelimit-limit-tokens", str(limit)),
            ("x-ratelimit-remaining-tokens", str(max(0, limit - token_debt))),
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
