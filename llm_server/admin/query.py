"""Reading the query string."""

from typing import Annotated, TypeVar

import msgspec
from flask import request
from msgspec import Meta, Struct

from llm_server.api.body import misfit

T = TypeVar("T")


class Page(Struct):
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0
    limit: Annotated[int, Meta(ge=1, le=500)] = 50


def query(shape: type[T]) -> T:
    """An empty parameter is the same as none. A 400 names the one that is wrong."""
    try:
        return msgspec.convert({k: v for k, v in request.args.items() if v}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise misfit(error) from None
