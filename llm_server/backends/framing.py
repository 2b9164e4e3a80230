"""Cuts a streamed body into its JSON documents, whether they come as server-sent events or as lines."""

from collections.abc import Iterable, Iterator

from llm_server.backends import failures
from llm_server.config import MIB

MAX_LINE = 64 * MIB


def payloads(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each document, still as bytes, so that a character split over two pieces stays whole.

    Comments and event names are skipped. Every engine writes a document on one line, so a split on newlines
    is enough. An SSE parser would drop Ollama's JSON lines and llama-server's `error:` lines.
    """
    partial = bytearray()
    for piece in pieces:
        *lines, rest = piece.split(b"\n")
        if partial and lines:
            lines[0] = bytes(partial) + lines[0]
            partial.clear()
        for line in lines:
            if line and (payload := _payload(line)):
                yield payload
        if rest:
            partial += rest
            if len(partial) > MAX_LINE:
                raise failures.malformed(f"a line of the stream is longer than {MAX_LINE} bytes")
    if payload := _payload(bytes(partial)):
        yield payload


def _payload(line: bytes) -> bytes:
    if line.startswith(b"data:"):
        return line[5:].strip()
    if line.startswith(b"{"):
        return line.rstrip()
    if line.startswith(b"error:"):  # llama-server's form until late 2025
        return b'{"error":%b}' % line[6:]
    return b""
