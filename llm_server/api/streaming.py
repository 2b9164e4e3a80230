"""A reply as server-sent events."""

import random
from collections.abc import Iterable, Iterator
from typing import Protocol

from flask import Response

from llm_server.api.exchange import Exchange
from llm_server.api.failures import as_gateway_error
from llm_server.errors import GatewayError
from llm_server.generation import Event
from llm_server.reply import Reply, Waiting


class Encoder(Protocol):
    """A dialect's way of writing one stream. Each method returns whole frames, or nothing."""

    def start(self) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def fail(self, error: GatewayError) -> bytes: ...


def stream(exchange: Exchange, reply: Reply, encoder: Encoder) -> Response:
    """The headers wait a moment for the first event, so that an early failure gets a real status."""
    # Cut at random, or thousands that came at once would all wake at once, now and for each comment.
    reply.wait(exchange.pipeline.config.server.stream_grace_seconds * random.uniform(0.75, 1))
    return event_stream(_frames(exchange, reply, encoder))


def event_stream(frames: Iterable[bytes]) -> Response:
    headers = [("cache-control", "no-cache"), ("x-accel-buffering", "no")]
    return Response(
        frames, 200, headers, content_type="text/event-stream; charset=utf-8", direct_passthrough=True
    )


def comment(waiting: Waiting) -> bytes:
    if waiting.ahead is None:
        return b": running\n\n"
    return b": queue position=%d estimated_wait_sec=%.1f\n\n" % (waiting.ahead, waiting.seconds)


def _frames(exchange: Exchange, reply: Reply, encoder: Encoder) -> Iterator[bytes]:
    server = exchange.pipeline.config.server
    encode = encoder.event
    head = b""
    try:
        if not reply.wait(0):
            reply.follow_place()
            yield comment(reply.waiting) if server.stream_comments else b""
        head = encoder.start()
        for batch in reply.batches(server.stream_comment_seconds if server.stream_comments else None):
            if isinstance(batch, Waiting):
                yield comment(batch)
            elif frames := head + b"".join([encode(event) for event in batch]):
                head = b""
                yield frames
    except Exception as raised:
        exchange.error = as_gateway_error(raised)
        yield head + encoder.fail(exchange.error)
