"""What a worker is given to do, in the form in which RQ stores a job."""

from typing import Any

import msgspec
from msgspec import Struct

from llm_server.generation import Prefix, Work

VERSION = 2
FUNCTION = "workers.jobs.generate"


class Documents(Struct, frozen=True):
    """The document cache that a prompt begins with."""

    id: str
    prefixes: int  # so many of the payload's first prefixes are its own
    owner: str = ""  # the account, if the snapshot of the documents alone serves all their readers
    digests: tuple[str, ...] = ()  # then that snapshot's names for those prefixes, the same in every scope


class JobPayload(Struct, frozen=True, omit_defaults=True):
    version: int
    work: Work
    model: str
    account: str
    scope: str  # cached work is reused only within one scope
    prefixes: tuple[Prefix, ...]
    prompt_tokens: int  # an estimate, to charge if the engine never gives its count
    live: bool = False  # somebody streams it, or may join it and stream
    whole: bool = False  # somebody, or the cache, needs all its events at the end
    batch: bool = False
    save_prompt: bool = False  # save its prefix on first use
    documents: Documents | None = None
    strict_fields: bool = False  # if the engine refuses a preference, the request fails
    audio_file: str = ""  # the name in files_dir of the work's audio


class PayloadSerializer:
    """RQ's serializer interface. It reads JSON of one shape, so a job can hold nothing but a JobPayload."""

    _decoder = msgspec.json.Decoder(tuple[str, None, tuple[JobPayload], dict[str, None]])

    @staticmethod
    def dumps(job: Any, /) -> bytes:
        return msgspec.json.encode(job)

    @classmethod
    def loads(cls, data: bytes, /) -> Any:
        return cls._decoder.decode(data)


def job_data(payload: JobPayload) -> bytes:
    return PayloadSerializer.dumps((FUNCTION, None, (payload,), {}))
