"""What resuming has lately cost one engine.

While an engine reads a reply again, or restores it, its other slots write slowly or not at all. So dear
resumes are also bounded for the engine as a whole, and not only for each job.
"""

OVERHEAD_SECONDS = 0.05  # of a resume, taken to be round trips that hold no other slot up
TIME_PER_STALL = 35  # so stalls take 3% of an engine's time
MOST_DEBT_SECONDS = 15  # with more, no job is paused for a newcomer


class PauseBudget:
    """Times are those of the monotonic clock."""

    def __init__(self) -> None:
        self._paid_at = 0.0
        self._stall_ended = 0.0
        self._last_resume: tuple[float, int] | None = None  # seconds, tokens

    def record_resume(self, began: float, ended: float, tokens: int) -> None:
        self._last_resume = (ended - began, max(tokens, 1))
        # Resumes that overlap stall the engine once.
        stall = max(ended - max(began + OVERHEAD_SECONDS, self._stall_ended), 0)
        self._paid_at = max(self._paid_at, began) + TIME_PER_STALL * stall
        self._stall_ended = max(self._stall_ended, ended)

    def expected_seconds(self, tokens: int, *, has_prefix_cache: bool) -> float:
        """For a resume with so many tokens, judging by the last: it shows whether a cache helps here."""
        if not self._last_resume:
            return 0 if has_prefix_cache else float("inf")
        seconds, its_tokens = self._last_resume
        return seconds * max(tokens / its_tokens, 1)

    def allows(self, seconds: float, now: float, *, for_newcomer: bool) -> bool:
        """Whether to pause a job whose resume will take `seconds`."""
        return seconds <= OVERHEAD_SECONDS or self._paid_at - now <= for_newcomer * MOST_DEBT_SECONDS
