"""Whether snapshots pay on one engine, judged by recent times for saving, restoring and reading prompts."""

from typing import Literal

from llm_server.cache.snapshot_store import Samples

Activity = Literal["read", "save", "restore"]

MEMORY_MS = 3_600_000  # older measurements are forgotten, so a kind that was turned off is tried again
SAMPLES = 8
NEGLIGIBLE_MS = 100  # a cost below this is not weighed: it is within the noise of the measurements
FAILURES = 3  # so many useless snapshots in a row turn off their kind: prefixes or conversations


class CostModel:
    def __init__(self, timings: dict[str, Samples], now: int) -> None:
        self.changed: dict[str, Samples] = {}
        self.now = now
        self._timings = {
            name: [sample for sample in samples if sample[0] > now - MEMORY_MS]
            for name, samples in timings.items()
        }

    def record_time(self, activity: Activity, seconds: float, tokens: int) -> None:
        self._add(activity, seconds * 1000 / max(tokens, 1))

    def record_outcome(self, exact: bool, *, helped: bool) -> None:
        self._add(_kind(exact), float(helped))

    def helps(self, exact: bool) -> bool:
        """Judged for each kind: a model that cannot rewind a conversation can still extend a prefix."""
        latest = self._timings.get(_kind(exact), [])[-FAILURES:]
        works = len(latest) < FAILURES or any(helped for _, helped in latest)
        return works and (exact or self.helps(exact=True))

    def worth_restoring(self, tokens: int, gained: int) -> bool:
        """Whether to restore a snapshot of `tokens` in order not to read `gained`."""
        return self._beats_reading(self._ms("restore", tokens), gained)

    def worth_keeping(self, tokens: int, *, exact: bool) -> bool:
        """Whether a snapshot of `tokens` would be restored."""
        return self.helps(exact) and self.worth_restoring(tokens, tokens)

    def worth_saving(self, tokens: int, gained: int, share: float) -> bool:
        """A shared prefix is saved once for many uses, but a whole prompt for one use at most. So its save
        may take only a `share` of the time that reading the `gained` tokens took."""
        cheap = self._beats_reading(self._ms("save", tokens), gained * share)
        return cheap and self.worth_keeping(tokens, exact=False)

    def _beats_reading(self, ms: float, tokens: float) -> bool:
        reading = self._ms("read", tokens)
        return ms < NEGLIGIBLE_MS or not reading or ms < reading

    def _ms(self, activity: Activity, tokens: float) -> float:
        """0 until it is known. The fastest sample counts, since others include waiting for other slots."""
        samples = self._timings.get(activity, [])
        return tokens * min(value for _, value in samples) if len(samples) > 1 else 0

    def _add(self, name: str, value: float) -> None:
        samples = [*self._timings.get(name, []), (self.now, value)][-SAMPLES:]
        self._timings[name] = self.changed[name] = samples


def _kind(exact: bool) -> str:
    return "prefixes" if exact else "conversations"
