"""Saved states as the operator and their owners see them: how much they take, and erasing them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from llm_server.store.connection import Store

VERSION = 1  # part of each engine's identity, so a state in another format is never found

_OURS = re.compile(r"llm-[0-9a-f]{8}-[0-9a-f-]+\.state")


class State(Struct, frozen=True):
    """A file that holds what one slot held."""

    identity: str  # of the weights, and of the engine's format for states
    scope: str
    account: str
    document: str  # the id of the document cache that it begins with, if any
    digests: tuple[str, ...]  # of the prefixes that it holds, shortest first
    exact: bool  # it ends with the last of them; otherwise it is a whole prompt and its reply
    nonce: str  # tells it from other states that have had its file's name
    tokens: int
    made: int  # in milliseconds
    file: str = ""
    bytes: int = 0
    checksum: int | None = None  # CRC-32, if the gateway can reach the file


class SavedSizes(Struct, frozen=True):
    prompts: int
    prompt_bytes: int
    documents: int
    document_bytes: int


decode_state = msgspec.json.Decoder(State).decode


def saved_sizes(store: Store) -> SavedSizes:
    names, redis = store.names, store.redis
    states = [
        decode_state(record)
        for shelf in redis.hkeys(names.state_folders)
        for record in redis.hvals(names.state + shelf.decode())
    ]
    prompts = [state.bytes for state in states if not state.document]
    documents = [state.bytes for state in states if state.document]
    return SavedSizes(len(prompts), sum(prompts), len(documents), sum(documents))


def clear_states(store: Store, account: str = "", *, documents: bool | None = None) -> int:
    """Erase the states of one account or of all, and return how many.

    `documents`: True takes only those of document caches, and False only the others.
    """
    return _erase(store, "", account, documents is not True, documents is not False)


def erase_document_states(store: Store, document: str) -> None:
    _erase(store, document, "", False, True)


def expire_states(store: Store, ttl_seconds: float) -> None:
    _remove_listed(store.run("expire_states", round(ttl_seconds * 1000)))


def remove_files(folder: str, files: Iterable[str]) -> None:
    """As far as this machine can. They also stay listed as trash until a worker has seen to them."""
    for file in files:
        if folder and _OURS.fullmatch(file):
            with suppress(OSError):
                Path(folder, file).unlink()


def _erase(store: Store, document: str, account: str, prompts: bool, documents: bool) -> int:
    return _remove_listed(store.run("erase_states", document, account, int(prompts), int(documents)))


def _remove_listed(row: list[bytes]) -> int:
    for folder, file in zip(row[::2], row[1::2], strict=True):
        remove_files(folder.decode(), [file.decode()])
    return len(row) // 2
