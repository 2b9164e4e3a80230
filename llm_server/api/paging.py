"""What stored things have in common on the wire: pages of a list, and metadata."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

import flask
import msgspec
from msgspec import Meta, Struct

from llm_server.api.body import misfit
from llm_server.errors import invalid

T = TypeVar("T")

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class Page(Struct):
    after: str = ""
    limit: int | None = None
    order: Literal["asc", "desc"] = "desc"

    def of(self, entries: Iterable[dict[str, Any]], usual: int = 20, most: int = 100) -> dict[str, Any]:
        """`entries` are in the order that was asked for, and start after `after`."""
        limit = usual if self.limit is None else self.limit
        if not 1 <= limit <= most:
            raise invalid(f"'limit' must be from 1 to {most}.", "limit")
        found = list(islice(entries, limit + 1))
        data = found[:limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
        more = len(found) > limit
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}


def query(shape: type[T]) -> T:
    """The parameters in the URL."""
    try:
        return msgspec.convert({k: v for k, v in flask.request.args.items() if v}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise misfit(error) from None
