"""A program that reads a PDF on stdin and writes its text to stdout, a page at a time.

Its arguments are its limits: bytes of text, bytes of memory, and seconds of CPU.
It imports nothing of the gateway, so that it starts quickly.
"""

import contextlib
import io
import os
import resource
import sys

from pypdf import PdfReader


def main(text_bytes: int, memory_bytes: int, cpu_seconds: int) -> None:
    os.nice(10)
    # The limit on CPU ends this process even if its parent has died.
    for kind, limit in ((resource.RLIMIT_AS, memory_bytes), (resource.RLIMIT_CPU, cpu_seconds)):
        with contextlib.suppress(ValueError):  # the system's own limit is lower, or it has no such limit
            resource.setrlimit(kind, (limit, limit))
    for page in PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages:
        text = f"{page.extract_text()}\n\n".encode(errors="replace")
        text_bytes -= sys.stdout.buffer.write(text[: text_bytes + 1])
        sys.stdout.buffer.flush()
        if text_bytes < 0:
            break


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
