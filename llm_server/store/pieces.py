"""Large values cross Redis in pieces.

A script holds up all of Redis while it copies its arguments and results, and a long command holds up all who
share its connection. So a large payload or reply is a list, written and read a few pieces at a time.
"""

from collections.abc import Iterator

from llm_server.store.connection import Store, StoreError

PIECE_BYTES = 256 * 1024
_PIECES_PER_READ = 4


class PiecesLost(StoreError):
    """Redis has cleared a value away while it was being written or read."""


def read_pieces(store: Store, key: str, count: int) -> Iterator[bytes]:
    """The first `count` items of a list, each fetched shortly before it is wanted."""
    for start in range(0, count, _PIECES_PER_READ):
        wanted = min(_PIECES_PER_READ, count - start)
        pieces = store.redis.lrange(key, start, start + wanted - 1)
        if len(pieces) < wanted:
            raise PiecesLost
        yield from pieces
