"""A job's journal: what its engine has written so far, from which any worker can go on with the reply.

It holds the engine's own events, before stop strings, tool calls and the like are read from them. Reading
them again gives the same events for the client, in the same pieces, so a count says which it has had.
"""

import msgspec
from msgspec import Struct

from llm_server.generation import Event, Usage
from llm_server.store.connection import Store

PAGE = 1000  # pieces in one read


class Progress(Struct, array_like=True, gc=False):
    """One piece of a journal, or all the pieces of its last choice joined."""

    choice: int  # the one under way; all before it are whole, and have been delivered
    usage: Usage  # of those before it
    sent: int  # how many of this choice's events for the client have gone to streams
    logged: int  # and how many are in the job's event log
    ms: int  # for how long this choice has been generating
    raw: list[Event]  # the engine's events for it, since the piece before
    pieces: int = 0  # how many the journal should have, with this one


_decode = msgspec.json.Decoder(Progress).decode


def read_progress(store: Store, fencing_token: str, pieces: int) -> Progress | None:
    """Where the journal ends. None if the lease has been lost meanwhile, or the journal has a gap."""
    key, length = store.names.journal + fencing_token, pieces
    found: list[Progress] = []  # the last first
    while pieces and (not found or found[-1].choice == found[0].choice):
        start = max(0, pieces - PAGE)
        page = store.redis.lrange(key, start, pieces - 1)
        if len(page) < pieces - start:
            return None
        found += map(_decode, reversed(page))
        pieces = start
    last = found[0]
    if last.pieces != length:  # its key was lost, and made anew by later pieces
        store.redis.unlink(key)  # so when the lease runs out, the job starts again or fails
        return None
    last.raw = [event for piece in reversed(found) if piece.choice == last.choice for event in piece.raw]
    return last
