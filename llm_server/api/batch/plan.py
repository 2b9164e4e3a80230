"""Validates a batch's file and writes its plan: an order of lines that groups shared prompt prefixes."""

import codecs
import hashlib
import heapq
import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Raw, Struct, field

from llm_server.api.body import decode_checked
from llm_server.api.json_limits import check_structure
from llm_server.config import LimitsConfig
from llm_server.errors import GatewayError, invalid
from llm_server.records import disk
from llm_server.records.batches import Problem
from llm_server.runtime.pacing import yield_to_loop

MAX_LINES = 50_000
MAX_LINES_WITH_BLANKS = 1_000_000
MAX_PROBLEMS = 100
MAX_ID_LENGTH = 1000

_LOCATION = struct.Struct(">II")  # of a line in its file: offset, length
_PREFIX_LENGTHS = [round(16 * 1.2**step) for step in range(62)]  # up to 1 MB
_SORT_RUN_LINES = 2000  # lines that are sorted at once
_YIELD_SECONDS = 0.002  # the longest that reading blocks other greenlets


class Line(Struct):
    custom_id: str
    body: Raw
    method: str = "POST"
    url: str = ""


class _PromptFields(Struct):
    """The fields of a body that make its prompt, in the order in which they come there."""

    model: Any = None
    user: Raw = Raw()
    instructions: Raw = Raw()
    tools: Raw = Raw()
    messages: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()


class FileReport(Struct):
    total: int = 0
    model: str | None = None  # set if every line names the same model
    problems: list[Problem] = field(default_factory=list)


class Plan:
    """Reads the lines of a validated file by their index in the plan."""

    def __init__(self, source: BinaryIO, plan: BinaryIO) -> None:
        self._source = source
        self._plan = plan

    def size(self, index: int) -> int:
        return self._location(index)[1]

    def line(self, index: int) -> Line:
        offset, length = self._location(index)
        data = os.pread(self._source.fileno(), length, offset)
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=Line)

    def _location(self, index: int) -> tuple[int, ...]:
        return _LOCATION.unpack(os.pread(self._plan.fileno(), _LOCATION.size, index * _LOCATION.size))


def write_plan(source: Path, plan: Path, endpoint: str, limits: LimitsConfig) -> FileReport:
    """The plan is written only if there are no problems."""
    report = FileReport()
    seen: dict[int, int] = {}
    runs: list[list[bytes]] = [[]]
    for number, offset, data in _lines(source, limits.max_body_bytes):
        report.total += 1
        try:
            if report.total > MAX_LINES or number > MAX_LINES_WITH_BLANKS:
                limit = f"{MAX_LINES} requests, and {MAX_LINES_WITH_BLANKS} lines with the blank ones"
                raise invalid(f"A batch may have {limit}.", code="too_many_tasks")
            line = _checked(data, endpoint, limits)
            digest = int.from_bytes(hashlib.blake2b(line.custom_id.encode(), digest_size=11).digest())
            if (first := seen.setdefault(digest, number)) != number:
                problem = f"The custom_id {line.custom_id[:100]!r} is also on line {first}."
                raise invalid(problem, "custom_id", "duplicate_custom_id")
            prompt_fields = decode_checked(bytes(line.body), _PromptFields)
        except GatewayError as error:
            report.problems.append(
                Problem(error.code, f"Line {number}: {error.message}", number, error.param)
            )
            if len(report.problems) == MAX_PROBLEMS or error.code in ("too_many_tasks", "invalid_encoding"):
                break
            continue
        model = prompt_fields.model[:200] if isinstance(prompt_fields.model, str) else None
        report.model = model if report.total == 1 or report.model == model else None
        if len(runs[-1]) == _SORT_RUN_LINES:
            runs.append([])
        runs[-1].append(_sort_key(model or "", prompt_fields) + _LOCATION.pack(offset, len(data)))
    if not report.total:
        report.problems.append(Problem("empty_file", "The file has no requests."))
    if not report.problems:
        _write(plan, runs)
    return report


def _lines(source: Path, max_bytes: int) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each line that is not blank. One that is too long is cut."""
    # In Latin-1 a character is a byte, and text mode knows every kind of line ending.
    with source.open(encoding="latin-1", newline="") as file:
        number = offset = 0
        last_yield, starts = time.monotonic(), True
        while data := file.readline(max_bytes + 3).encode("latin-1"):
            number += starts
            past_limit = len(data) > max_bytes + 2 or number > MAX_LINES_WITH_BLANKS
            if starts and (past_limit or data.removeprefix(codecs.BOM_UTF8).strip()):
                yield number, offset, data
            offset, starts = offset + len(data), data.endswith((b"\n", b"\r"))
            if time.monotonic() > last_yield + _YIELD_SECONDS:
                yield_to_loop()
                last_yield = time.monotonic()


def _checked(data: bytes, endpoint: str, limits: LimitsConfig) -> Line:
    if len(data.rstrip(b"\r\n")) > limits.max_body_bytes:
        problem = f"It is longer than the limit (max_body_bytes) of {limits.max_body_bytes} bytes."
        raise invalid(problem, code="request_too_large")
    try:
        # UTF-16 is valid UTF-8 where it has no byte-order mark, but JSON never holds a zero byte.
        is_text = "\0" not in data.decode()
    except UnicodeDecodeError:
        is_text = False
    if not is_text:
        raise invalid("It is not UTF-8 text. Save the file as UTF-8.", code="invalid_encoding")
    check_structure(data, limits)
    try:
        line = decode_checked(data, Line)
    except GatewayError as error:
        if error.param:
            raise
        detail = error.message.partition(": ")[2]
        raise invalid(f"Each line must be one JSON object: {detail}", code="invalid_json_line") from None
    if not 0 < len(line.custom_id) <= MAX_ID_LENGTH:
        raise invalid(f"'custom_id' must have from 1 to {MAX_ID_LENGTH} characters.", "custom_id")
    if line.method.upper() != "POST":
        raise invalid("'method' must be POST.", "method", "invalid_method")
    if line.url not in ("", endpoint):
        raise invalid(f"'url' must be {endpoint}, the batch's endpoint.", "url", "mismatched_endpoint")
    return line


def _sort_key(model: str, prompt_fields: _PromptFields) -> bytes:
    """A key that sorts shared prefixes together: one hash byte for each of ever longer prefixes."""
    text = memoryview(b"".join(msgspec.structs.astuple(prompt_fields)[1:]))
    crc = zlib.crc32(model.encode())
    key, start = bytearray(crc.to_bytes(4)), 0
    for cut in _PREFIX_LENGTHS:
        if cut >= len(text):
            break
        crc, start = zlib.crc32(text[start:cut], crc), cut
        key.append(crc & 255)
    return bytes(key)


def _write(path: Path, runs: list[list[bytes]]) -> None:
    for run in runs:
        run.sort()
        yield_to_loop()
    with disk.create(path) as plan:
        for count, entry in enumerate(heapq.merge(*runs), 1):
            plan.write(entry[-_LOCATION.size :])
            if count % _SORT_RUN_LINES == 0:
                yield_to_loop()
        disk.sync(plan)
