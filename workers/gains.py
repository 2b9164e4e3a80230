"""Whether saving and restoring pay on one engine, judged by what they and reading have lately taken."""

from typing import Literal

from llm_server.store.shelves import Samples

Activity = Literal["read", "save", "restore"]

MEMORY_MS = 3_600_000  # older measurements are forgotten, so what was stopped is tried again
SAMPLES = 8
SLIGHT_MS = 100  # a cost below this is not weighed: it is within the noise of the measurements
FAILURES = 3  # so many in a row stop states of that kind


class Gains:
    def __init__(self, measured: dict[str, Samples], now: int) -> None:
        self.changed: dict[str, Samples] = {}
        self.now = now
        self._measured = {
            name: [sample for sample in samples if sample[0] > now - MEMORY_MS]
            for name, samples in measured.items()
        }

    def timed(self, activity: Activity, seconds: float, tokens: int) -> None:
        self._add(activity, seconds * 1000 / max(tokens, 1))

    def ended(self, exact: bool, *, helped: bool) -> None:
        self._add(_kind(exact), float(helped))

    def helps(self, exact: bool) -> bool:
        """A model that cannot rewind a conversation's state can still go on from the end of a prefix's."""
        latest = self._measured.get(_kind(exact), [])[-FAILURES:]
        works = len(latest) < FAILURES or any(helped for _, helped in latest)
        return works and (exact or self.helps(exact=True))

    def worth_restoring(self, tokens: int, gained: int) -> bool:
        """Whether to restore a state of `tokens` in order not to read `gained`."""
        return self._beats_reading(self._ms("restore", tokens), gained)

    def worth_saving(self, tokens: int, gained: int, *, exact: bool) -> bool:
        """A shared prefix is saved once for many uses, but a conversation again and again, each time for
        one: its saves may take a quarter of the time that reading the new part took."""
        if not self.helps(exact) or not self.worth_restoring(tokens, tokens):
            return False
        return exact or self._beats_reading(self._ms("save", tokens), gained / 4)

    def _beats_reading(self, ms: float, tokens: float) -> bool:
        reading = self._ms("read", tokens)
        return ms < SLIGHT_MS or not reading or ms < reading

    def _ms(self, activity: Activity, tokens: float) -> float:
        """0 until it is known. The least counts, since the rest include waiting for other slots."""
        samples = self._measured.get(activity, [])
        return tokens * min(value for _, value in samples) if len(samples) > 1 else 0

    def _add(self, name: str, value: float) -> None:
        samples = [*self._measured.get(name, []), (self.now, value)][-SAMPLES:]
        self._measured[name] = self.changed[name] = samples


def _kind(exact: bool) -> str:
    return "prefixes" if exact else "conversations"
