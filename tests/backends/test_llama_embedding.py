import struct

import pytest

from llm_server.backends import failures
from llm_server.backends.llama_embedding import embed_in_pieces
from llm_server.errors import GatewayError
from llm_server.generation import Usage


def engine(batch, taken, message=b"input is too large to process. increase the physical batch size"):
    """A token is a character or an id. The first piece lies on one axis, and the others on another."""

    def embed(piece):
        if len(piece) > batch:
            raise failures.from_status(500, message, "http://engine")
        taken.append(piece)
        return struct.pack("<2f", len(taken) == 1, len(taken) > 1), Usage(len(piece))

    return embed


@pytest.mark.parametrize("prompt", ["some words of text " * 9, "字" * 171, tuple(range(171))])
def test_every_token_is_embedded_once(prompt):
    taken = []
    assert embed_in_pieces(prompt, engine(20, taken))[1].prompt_tokens == 171
    assert [token for piece in taken for token in piece] == list(prompt)


def test_pieces_are_weighted_by_their_tokens():
    vector, _ = embed_in_pieces("abcdefg", engine(4, []))
    assert struct.unpack("<2f", vector) == pytest.approx((0.6, 0.8))


def test_another_failure_is_not_retried_in_pieces():
    with pytest.raises(GatewayError, match="status 500"):
        embed_in_pieces("abcdefg", engine(4, [], b"out of memory"))
