"""What a worker is given to do, in the form in which RQ stores a job."""

from typing import Any

import msgspec
from msgspec import Struct

from llm_server.generation import Prefix, Work

VERSION = 1
FUNCTION = "workers.jobs.generate"


class Documents(Struct, frozen=True):
    """The document cache that a prompt begins with."""

    id: str
    prefixes: int  # so many of the order's first prefixes are its own


class Order(Struct, frozen=True, omit_defaults=True):
    version: int
    work: Work
    model: str
    account: str
    scope: str  # cached work is reused only within one scope
    prefixes: tuple[Prefix, ...]
    prompt_tokens: int  # an estimate, to charge if the engine never gives its count
    live: bool = False  # somebody streams it, or may join it and stream
    whole: bool = False  # somebody, or the cache, needs all its events at the end
    save_prompt: bool = False  # save its prefix on first use
    documents: Documents | None = None


class OrderSerializer:
    """RQ's serializer interface. It reads JSON of one shape, so a job can hold nothing but an Order."""

    _decoder = msgspec.json.Decoder(tuple[str, None, tuple[Order], dict[str, None]])

    @staticmethod
    def dumps(job: Any, /) -> bytes:
        return msgspec.json.encode(job)

    @classmethod
    def loads(cls, data: bytes, /) -> Any:
        return cls._decoder.decode(data)


def job_data(order: Order) -> bytes:
    return OrderSerializer.dumps((FUNCTION, None, (order,), {}))
