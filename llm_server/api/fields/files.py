"""The text of a file that is sent inside a request: a PDF, or UTF-8."""

import binascii
import hashlib
import subprocess
import sys
import time
from collections import OrderedDict
from pathlib import Path

from gevent.lock import Semaphore

from llm_server.config import MIB
from llm_server.prompt.history import note
from llm_server.runtime.pacing import before_pass_over

MAX_PDF_BYTES = 20 * MIB
MAX_PDF_SECONDS = 20.0
MAX_PDF_TEXT_BYTES = 2 * MIB
MAX_PDF_MEMORY_BYTES = 1024 * MIB
# For all the PDFs of one request. No further one is begun once either is spent.
MAX_REQUEST_SECONDS = 40.0
MAX_REQUEST_CHARS = 8_000_000

_CACHE_BYTES = 32 * MIB
_ENTRY_BYTES = 300  # of a cache entry, beside its text
_EXTRACTOR = Path(__file__).with_name("pdf_extractor.py")


class _TextCache:
    """The texts of the PDFs used last. A client sends its PDF again with every turn."""

    def __init__(self) -> None:
        self._texts: OrderedDict[tuple[str, bytes], str] = OrderedDict()
        self._bytes = 0

    def get(self, key: tuple[str, bytes]) -> str | None:
        if key in self._texts:
            self._texts.move_to_end(key)
        return self._texts.get(key)

    def put(self, key: tuple[str, bytes], text: str) -> None:
        if key in self._texts:
            return
        self._texts[key] = text
        self._bytes += _ENTRY_BYTES + sys.getsizeof(text)
        while self._bytes > _CACHE_BYTES and self._texts:
            self._bytes -= _ENTRY_BYTES + sys.getsizeof(self._texts.popitem(last=False)[1])


_cache = _TextCache()
_extractors = Semaphore(2)


class FileReader:
    """Reads the files of one request. A file that cannot be read becomes a note, never an error."""

    def __init__(self, account: str) -> None:
        self._account = account  # part of the cache key, so that timing reveals nobody else's files
        self._seconds = 0.0
        self._chars = 0

    def text(self, encoded: str) -> str:
        """`encoded` is base64, bare or in a data: URL."""
        before_pass_over(len(encoded))
        try:
            data = binascii.a2b_base64(encoded[encoded.find(",", 0, 300) + 1 :])
        except ValueError:
            return note("file", "its data is not base64")
        if data.startswith(b"%PDF-"):
            return self._pdf_text(data)
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError:
            return note("file", "it is neither a PDF nor UTF-8 text")

    def _pdf_text(self, data: bytes) -> str:
        if len(data) > MAX_PDF_BYTES:
            return note("PDF", f"it is larger than {MAX_PDF_BYTES // MIB} MiB")
        before_pass_over(len(data))
        key = (self._account, hashlib.sha256(data).digest())
        text = _cache.get(key)
        if self._chars >= MAX_REQUEST_CHARS or (text is None and self._seconds >= MAX_REQUEST_SECONDS):
            return note("PDF", "the request has more PDFs than can be read at once")
        if text is None:
            with _extractors:
                started = time.monotonic()
                text = _cache.get(key) or _extract(data)  # another request may have read it meanwhile
                self._seconds += time.monotonic() - started
                _cache.put(key, text)
        self._chars += len(text)
        return text


def _extract(pdf: bytes) -> str:
    """In a process of its own, which can be killed, and takes no time from this one's streams."""
    limits = (MAX_PDF_TEXT_BYTES, MAX_PDF_MEMORY_BYTES, int(MAX_PDF_SECONDS) + 1)
    command = [sys.executable, "-P", str(_EXTRACTOR), *map(str, limits)]
    try:
        done = subprocess.run(
            command, input=pdf, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, timeout=MAX_PDF_SECONDS
        )
        output, problem = done.stdout, "it is damaged, locked or too complex" if done.returncode else ""
    except subprocess.TimeoutExpired as expired:
        output, problem = expired.stdout or b"", f"reading it took more than {MAX_PDF_SECONDS:g} seconds"
    if len(output) > MAX_PDF_TEXT_BYTES:
        problem = f"its text is longer than {MAX_PDF_TEXT_BYTES} bytes"
    text = output[:MAX_PDF_TEXT_BYTES].decode(errors="ignore").strip()
    if not text:
        return note("PDF", problem or "it has no text, and may be a scan")
    return f"{text}\n{note('rest of the PDF', problem)}" if problem else text
