"""Progress as whole lines on standard error, which read the same at a terminal and in a log."""

import sys
import time


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """Prints a line each time that another `step` per cent of the work is done."""

    def __init__(self, unit: str, step: int) -> None:
        self._unit = unit
        self._step = step
        self._steps_shown = 0
        self._started = time.monotonic()

    def update(self, done: float, total: float) -> None:
        percent = int(100 * done / total)
        if percent // self._step > self._steps_shown:
            self._steps_shown = percent // self._step
            minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
            say(f"  {percent:3}%  {done:.0f} of {total:.0f} {self._unit}, after {minutes}:{seconds:02}")
