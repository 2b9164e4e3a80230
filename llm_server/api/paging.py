"""Cursor pagination and metadata, shared by the routes for files, batches and responses."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

import flask
import msgspec
from msgspec import Meta, Struct

from llm_server.api.body import validation_error
from llm_server.errors import invalid

T = TypeVar("T")

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class CursorPage(Struct):
    after: str = ""
    limit: int | None = None
    order: Literal["asc", "desc"] = "desc"

    def of(
        self, entries: Iterable[dict[str, Any]], default_limit: int = 20, max_limit: int = 100
    ) -> dict[str, Any]:
        """One page of `entries`, which are already sorted by `order` and start after the id `after`."""
        limit = default_limit if self.limit is None else self.limit
        if not 1 <= limit <= max_limit:
            raise invalid(f"'limit' must be from 1 to {max_limit}.", "limit")
        found = list(islice(entries, limit + 1))
        data = found[:limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
        more = len(found) > limit
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}


def query(shape: type[T]) -> T:
    """Read the query string as `shape`. An empty parameter counts as absent."""
    try:
        return msgspec.convert({k: v for k, v in flask.request.args.items() if v}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise validation_error(error) from None
