"""The part of a list that a query string asks for."""

from typing import Annotated

from msgspec import Meta, Struct


class Page(Struct):
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0
    limit: Annotated[int, Meta(ge=1, le=500)] = 50
