"""A batch's results so far.

Each driver writes its own files, and Redis stores the committed length of each. So a torn line, or anything
that a driver writes after it has lost its lease, is never part of the results.
"""

import os
from pathlib import Path
from typing import BinaryIO

import msgspec

from llm_server.api.json_pieces import json_pieces
from llm_server.generation import Usage, new_id
from llm_server.records import disk
from llm_server.records.base import RecordLease
from llm_server.records.batches import Batches, BatchRecord, Progress
from llm_server.usage.ids import reply_id

_COPY_BYTES = 256 * 1024


class Journal:
    def __init__(self, batches: Batches, lease: RecordLease, batch: BatchRecord, folder: Path) -> None:
        self._batches = batches
        self._lease = lease
        self._batch = batch
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._unsynced: set[str] = set()
        self._saved = batch.progress.size
        self._open = set(batch.progress.open)

    @property
    def unsaved(self) -> bool:
        return bool(self._unsynced)

    def take(self) -> int:
        """The next line of the plan that has never been started."""
        progress = self._batch.progress
        self._open.add(progress.next)
        progress.next += 1
        return progress.next - 1

    def unanswered(self) -> list[int]:
        """The lines that have been started and have no answer."""
        return sorted(self._open)

    def answer(
        self, index: int, custom_id: str, status: int, request: str, body: object, usage: Usage
    ) -> None:
        response = {"status_code": status, "request_id": request, "body": body}
        self._write(
            index,
            "output" if status == 200 else "error",
            reply_id("batch_req_", request),
            custom_id,
            response,
            None,
        )
        progress = self._batch.progress
        progress.input_tokens += usage.prompt_tokens
        progress.cached_tokens += usage.cached_tokens
        progress.output_tokens += usage.completion_tokens

    def skip(self, index: int, custom_id: str, code: str, message: str) -> None:
        self._write(index, "error", new_id("batch_req_"), custom_id, None, {"code": code, "message": message})

    def save(self) -> bool:
        """Commit the results written so far. Returns whether the account is still within its file quota."""
        self._batch.progress.open = self.unanswered()
        # Copy the record: lines that finish during the fsync belong to the next save.
        batch = msgspec.json.decode(msgspec.json.encode(self._batch), type=BatchRecord)
        kinds, self._unsynced = self._unsynced, set()
        for kind in kinds:
            disk.sync(self._files[kind])
        room = self._batches.save(self._lease, batch, batch.progress.size - self._saved)
        self._saved = batch.progress.size
        return room

    def intact(self) -> bool:
        """Whether every result file is on disk, and at least as long as Redis says."""
        return all(
            (path := self._folder / f"{token}.{kind}").exists() and path.stat().st_size >= length
            for kind, lengths in self._batch.progress.segments.items()
            for token, length in lengths.items()
        )

    def start_again(self) -> None:
        self._batch.progress, self._open = Progress(), set()

    def gather(self, kind: str, target: Path) -> int:
        """Join the files of one kind into `target`, and return its size. This blocks."""
        draft = self._folder / f"{self._lease.token}.draft"
        with disk.create(draft) as whole:
            for token, left in self._batch.progress.segments[kind].items():
                with (self._folder / f"{token}.{kind}").open("rb") as segment:
                    while chunk := segment.read(min(left, _COPY_BYTES)):
                        left -= whole.write(chunk)
            whole.flush()
            os.fsync(whole.fileno())
            size = whole.tell()
        draft.replace(target)
        return size

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _write(self, index: int, kind: str, id: str, custom_id: str, response: object, error: object) -> None:
        line = {"id": id, "custom_id": custom_id, "response": response, "error": error}
        # Other lines end while this one is encoded, so none of it is written until all of it can be.
        pieces = [*map(_on_one_line, json_pieces(line)), b"\n"]
        if kind not in self._files:
            self._files[kind] = disk.create(self._folder / f"{self._lease.token}.{kind}")
        self._files[kind].writelines(pieces)
        progress = self._batch.progress
        lengths = progress.segments.setdefault(kind, {})
        lengths[self._lease.token] = lengths.get(self._lease.token, 0) + sum(map(len, pieces))
        progress.completed += kind == "output"
        progress.failed += kind == "error"
        self._open.remove(index)
        self._unsynced.add(kind)


def _on_one_line(json: bytes) -> bytes:
    """Many readers of JSON lines also end a line at these characters, which JSON allows inside a string."""
    if not json.isascii():
        for char in "\x85\u2028\u2029":
            json = json.replace(char.encode(), b"\\u%04x" % ord(char))
    return json
