"""How fast an engine is writing a job's reply."""

import math


class Pace:
    def __init__(self) -> None:
        self._first = self._last = self._longest_gap = 0.0
        self._events = 0

    def note_event(self, now: float) -> None:
        if self._events:
            self._longest_gap = max(self._longest_gap, now - self._last)
        else:
            self._first = now
        self._events, self._last = self._events + 1, now

    @property
    def seconds_per_event(self) -> float:
        """The mean gap without the longest, since a reply stands still while another slot reads a prompt."""
        gaps = self._events - 2
        return (self._last - self._first - self._longest_gap) / gaps if gaps > 0 else math.inf
