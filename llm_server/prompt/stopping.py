"""Filters on a reply's text. Each gives the same text however the engine splits it into chunks."""

from collections.abc import Iterator, Sequence

from llm_server.generation import Event, Finish, Text
from llm_server.prompt.instruct import MARKERS


class TextBuffer:
    """Text that is not yet known to belong to the reply, with the chunks that it came in."""

    def __init__(self) -> None:
        self.text = ""
        self._chunks: list[Text] = []

    def add(self, chunk: Text) -> None:
        self.text += chunk.text
        self._chunks.append(chunk)

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def take(self, length: int, *, whole_tokens: bool = False) -> list[Text]:
        """Remove so many characters from the start. A chunk's logprobs go with its first character."""
        taken, count, size = [], 0, 0
        for chunk in self._chunks:
            if size + len(chunk.text) > length or size == length < len(self.text):
                if size < length and not (whole_tokens and chunk.logprobs):
                    taken.append(Text(chunk.text[: length - size], chunk.choice, chunk.logprobs))
                    self._chunks[count] = Text(chunk.text[length - size :], chunk.choice)
                    size = length
                break
            taken.append(chunk)
            count, size = count + 1, size + len(chunk.text)
        del self._chunks[:count]
        self.text = self.text[size:]
        return taken

    def take_all(self) -> list[Text]:
        chunks, self._chunks, self.text = self._chunks, [], ""
        return chunks

    def skip(self, length: int) -> None:
        """Drop so many characters from the start. A chunk that is kept in part keeps its logprobs."""
        self.text = self.text[length:]
        while length and length >= len(self._chunks[0].text):
            length -= len(self._chunks.pop(0).text)
        if length:
            first = self._chunks[0]
            self._chunks[0] = Text(first.text[length:], first.choice, first.logprobs)


def until_stop(events: Iterator[Event], stops: Sequence[str]) -> Iterator[Event]:
    """Pass on the reply up to the first stop string, and then a Finish that names it, and no more."""
    stops = [stop for stop in stops if stop]
    firsts = {stop[0] for stop in stops}
    held = TextBuffer()
    for event in events:
        if not isinstance(event, Text):
            yield from held.take_all()
            yield event
        elif not held and firsts.isdisjoint(event.text):
            yield event
        else:
            held.add(event)
            # The first to be complete wins, as it would if the text came a character at a time.
            hits = [(at + len(stop), at, stop) for stop in stops if (at := held.text.find(stop)) >= 0]
            if hits:
                _, at, stop = min(hits)
                yield from held.take(at) if at else ()
                yield Finish("stop", stop, event.choice)
                return
            yield from held.take(undecided_from(held.text, stops), whole_tokens=True)


def undecided_from(text: str, stops: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that could still grow into a stop string."""
    earliest = len(text)
    for stop in stops:
        at = text.find(stop[0], max(len(text) - len(stop) + 1, 0), earliest)
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1, earliest)
        if at >= 0:
            earliest = at
    return earliest


def without_opening_marker(events: Iterator[Event]) -> Iterator[Event]:
    """Remove the white space and role markers with which a model opens an instruct reply."""
    held = TextBuffer()
    for event in events:
        if not isinstance(event, Text):
            yield from held.take_all()
            yield event
            continue
        held.add(event)
        rest = held.text.lstrip()
        while rest.startswith(MARKERS):
            rest = rest.partition(":")[2].lstrip()
        held.skip(len(held.text) - len(rest))
        if not any(marker.startswith(rest) for marker in MARKERS):
            yield from held.take_all()
            break
    yield from events


def without_trailing_space(events: Iterator[Event]) -> Iterator[Event]:
    """Remove the white space that ends an instruct reply: it belongs to the turn that would have followed."""
    held = TextBuffer()
    for event in events:
        if not isinstance(event, Text):
            if isinstance(event, Finish) and event.reason == "stop":
                yield from held.take(len(held.text.rstrip())) if held.text else ()
                held.take_all()
            yield from held.take_all()
            yield event
        elif not held and not event.text[-1:].isspace():
            yield event
        else:
            held.add(event)
            if visible := len(event.text.rstrip()):
                yield from held.take(len(held.text) - len(event.text) + visible, whole_tokens=True)
