import json

from llm_server.api.json_pieces import PIECE_BYTES, json_pieces, lazy_array


def test_nested_and_empty_arrays_are_written_as_lists_would_be():
    def value(array):
        def row(index, size):
            return {"index": index, "cells": array(lambda _, n: f"\0é{n}", range(size))}

        return {"before": "\0", "rows": array(row, [0, 1, 3]), "more": array(row, [2]), "after": None}

    plain = value(lambda render, sources: [render(*each) for each in enumerate(sources)])
    assert json.loads(b"".join(json_pieces(value(lazy_array)))) == plain


def test_items_are_made_only_as_their_pieces_are_taken():
    made = []
    pieces = json_pieces(lazy_array(lambda index, _: made.append(index) or "x" * 1000, range(10**9)))
    assert PIECE_BYTES <= len(next(pieces)) < PIECE_BYTES + 1010
    assert len(made) < PIECE_BYTES / 1000 + 2
