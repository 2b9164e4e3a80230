"""The log of a server process: one line a record, on standard error."""

import functools
import logging
import sys
import time


def start_logging(level: str) -> None:
    # Every request writes a line, so records skip what the line does not show (logging HOWTO, Optimization).
    logging._srcfile = None
    logging.logThreads = logging.logMultiprocessing = False
    logging.basicConfig(handlers=[_Lines()], format="%(message)s", level=logging.WARNING)
    # Libraries stay at warnings: their debug lines hold commands and URLs, and with them keys and prompts.
    for name in ("llm_server", "workers"):
        logging.getLogger(name).setLevel(level.upper())


class _Lines(logging.Handler):
    """A line is one write, so it needs no lock. StreamHandler's locks and dates cost as much as the rest."""

    def handle(self, record: logging.LogRecord) -> bool:
        try:
            text = self.format(record) if record.exc_info else record.getMessage()
            sys.stderr.write(f"{_date(int(record.created))} {record.levelname} [{record.process}] {text}\n")
        except Exception:
            self.handleError(record)
        return True


@functools.lru_cache(maxsize=1)
def _date(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(seconds))
