"""The log of a server process: one line a record, on standard error."""

import functools
import logging
import os
import sys
import time
from contextlib import suppress

REQUESTS = "llm_server.requests"  # the name of the access log's logger


def start_logging(level: str) -> None:
    logging.basicConfig(handlers=[_Lines()], format="%(message)s", level=logging.WARNING)
    # Libraries stay at warnings: their debug lines hold commands and URLs, and with them keys and prompts.
    for name in ("llm_server", "workers"):
        logging.getLogger(name).setLevel(level.upper())
    # Write access log lines directly: building a LogRecord would be a tenth of a cache hit's cost.
    if (requests := logging.getLogger(REQUESTS)).isEnabledFor(logging.INFO):
        requests.info = functools.partial(_write, "INFO")  # type: ignore[method-assign]


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _write(record.levelname, self.format(record))


def _write(level: str, text: str) -> None:
    with suppress(OSError):  # a full disk or a closed pipe must not fail requests
        sys.stderr.write(f"{_date(int(time.time()))} {level} [{os.getpid()}] {text}\n")


@functools.lru_cache(maxsize=1)
def _date(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(seconds))
