"""A reply as server-sent events."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from flask import Response

from llm_server.api.context import RequestContext
from llm_server.api.failures import as_gateway_error
from llm_server.api.json_pieces import in_pieces
from llm_server.errors import GatewayError
from llm_server.generation import Event
from llm_server.pipeline.reply import Reply, Waiting


class Encoder(Protocol):
    """A dialect's way of writing one stream. Each method returns whole frames, or nothing."""

    def start(self) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def fail(self, error: GatewayError) -> bytes: ...


def stream(
    ctx: RequestContext, reply: Reply, encoder: Encoder, keepalive: Callable[[Waiting], bytes] | None = None
) -> Response:
    """The headers wait a moment for the first event, so that an early failure gets a real status.

    `keepalive` writes what stands for a comment, in a dialect that has none.
    """
    # Cut at random, or thousands that came at once would all wake at once, now and for each comment.
    reply.wait(ctx.pipeline.config.server.stream_grace_seconds * random.uniform(0.75, 1))
    return event_stream(_frames(ctx, reply, encoder, keepalive or comment))


def event_stream(frames: Iterable[bytes]) -> Response:
    headers = [("cache-control", "no-cache"), ("x-accel-buffering", "no")]
    return Response(
        frames, 200, headers, content_type="text/event-stream; charset=utf-8", direct_passthrough=True
    )


def comment(waiting: Waiting) -> bytes:
    if waiting.ahead is None:
        return b": running\n\n"
    place = b": queue position=%d estimated_wait_sec=%.1f\n\n" % (waiting.ahead, waiting.seconds)
    return place + b": waiting for the model to load\n\n" if waiting.for_load else place


def _frames(
    ctx: RequestContext, reply: Reply, encoder: Encoder, keepalive: Callable[[Waiting], bytes]
) -> Iterator[bytes]:
    server = ctx.pipeline.config.server
    encode = encoder.event
    head = b""
    try:
        if not reply.wait(0):
            reply.follow_place()
            yield keepalive(reply.waiting) if server.stream_comments else b""
        head = encoder.start()
        for batch in reply.batches(server.stream_comment_seconds if server.stream_comments else None):
            if isinstance(batch, Waiting):
                yield keepalive(batch)
                continue
            # A few events can make many megabytes: with `echo`, each choice begins with its prompt.
            for frames in in_pieces(map(encode, batch)):
                if frames := head + frames:
                    head = b""
                    yield frames
    except Exception as raised:
        ctx.error = as_gateway_error(raised)
        yield head + encoder.fail(ctx.error)
