"""Reading what is published to a web process. lua/lib/messages.lua writes it, and describes its lines."""

from collections.abc import Iterator, Sequence

import msgspec

from llm_server.scheduler import scripts

_EVENTS, _BUNDLE = scripts.EVENTS.encode(), ord(scripts.BUNDLE)
_encode = msgspec.json.Encoder().encode
_decode_bundle = msgspec.json.Decoder(list[tuple[str, msgspec.Raw]]).decode


def bundle(entries: Sequence[tuple[str, bytes]]) -> bytes:
    """Several requests' events as one string, which costs Redis far less than a string for each."""
    return _encode([(request, msgspec.Raw(events)) for request, events in entries])


def unpack(published: bytes) -> Iterator[tuple[str, bytes]]:
    """Each request that gets a message, and that message: the letter of its kind, and then its body."""
    for line in published.split(b"\n"):
        heading, _, message = line.partition(b" ")
        names = heading.decode().split(",")
        if message[0] != _BUNDLE:
            for request in names:
                yield request, message
            continue
        void = {int(position) for position in names if position}
        for position, (request, events) in enumerate(_decode_bundle(message[1:])):
            if position not in void:
                yield request, _EVENTS + events
