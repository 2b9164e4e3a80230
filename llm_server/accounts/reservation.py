"""How many tokens a request is held to, before anybody knows how long its reply will be.

Clients send a `max_tokens` far above what they expect to get, so it says little about the reply.
The real usage is settled afterwards: an account that writes more than it reserved goes into debt.
"""

from msgspec import Struct

SHORT_REPLY_TOKENS = 256
USUAL_REPLY_TOKENS = 1024


class Reservation(Struct, frozen=True):
    needed: int  # the room that the account's limits must have for the request to be admitted
    reserved: int  # held against those limits until it ends


def reservation(
    prompt: int, choices: int, max_tokens: int, *, stated: bool, per_minute: int, per_day: int
) -> Reservation:
    """`max_tokens` is the most that one choice can write, and `stated` says whether the client set it."""
    replies = choices * min(max_tokens, USUAL_REPLY_TOKENS)
    limit = min(per_minute or per_day, per_day or per_minute)
    if not limit:
        return Reservation(prompt, prompt + replies)
    # A small limit still leaves room for several requests at once, and for any prompt that fits it.
    replies = min(replies, limit // (2 if stated else 4), max(0, limit - prompt))
    return Reservation(prompt + min(replies, SHORT_REPLY_TOKENS, limit // 4), prompt + replies)
