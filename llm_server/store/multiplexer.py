"""One connection to Redis that all the greenlets of a process share.

A command is sent at once if no other awaits a reply. Otherwise it is pipelined with the next ones. This
exists because redis-py's pool, with several system calls for each command, costs the whole gateway over
a tenth more CPU a request (docs/performance.md has the figures). redis-py still opens the connection.
"""

import copy
import os
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gevent
import hiredis
import redis
from gevent.event import AsyncResult, Event
from redis.connection import BaseParser  # type: ignore[attr-defined]

from llm_server.runtime.sockets import send_all

Argument = bytes | str | int | float
Command = tuple[Argument, ...]
pack: Callable[[Command], bytes] = hiredis.pack_command  # type: ignore[assignment]
BATCH_SIZE = 8  # this many unsent calls are sent at once, so that Redis can work while this process does


class Channel:
    """A connection to Redis with no socket timeout. Redis's error replies are returned, not raised."""

    def __init__(self, pool: Any) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._connection.connect()
        self._socket = self._connection._sock
        self._socket.settimeout(None)
        self._hub: Any = gevent.get_hub()
        # Waiting until the socket is readable saves a recv that would fail with EAGAIN. That is unsafe
        # with TLS, which may have buffered data while the socket has none.
        plain = not isinstance(self._socket, ssl.SSLSocket)
        self._readable = self._hub.loop.io(self._socket.fileno(), 1) if plain else None
        self._parser = hiredis.Reader(replyError=BaseParser.parse_error, protocolError=redis.ConnectionError)

    def send(self, data: bytes) -> None:
        send_all(self._socket, data)

    def send_nowait(self, data: bytes) -> bytes:
        """Send what fits in the socket's buffer and return the rest. A later `send` raises any error."""
        if self._readable is not None:  # a direct write would bypass TLS
            with suppress(OSError):
                return data[os.write(self._socket.fileno(), data) :]
        return data

    def reply(self) -> Any:
        while (reply := self._parser.gets()) is False:
            if self._readable is not None:
                self._hub.wait(self._readable)
            if not (data := self._socket.recv(65536)):
                raise redis.ConnectionError("Redis closed the connection")
            self._parser.feed(data)
        return reply

    def close(self) -> None:
        if self._readable is not None:
            self._readable.close()
        self._connection.disconnect()


class Multiplexer:
    """If Redis is silent for `timeout` seconds, or the connection breaks, every pending call fails."""

    def __init__(self, pool: Any, timeout: float) -> None:
        self._pool = pool
        self._timeout = timeout
        self._unsent: list[bytes] = []
        self._pending: deque[AsyncResult[Any] | None] = deque()  # in order; None: discard that reply
        self._idle_channel: Channel | None = None  # None while connecting or in the middle of a write
        self._reply_count = 0
        self._has_unsent = Event()
        self._outdated = Event()
        self._connection_loop: Any = None

    def call(self, *commands: Command) -> Any:
        """Send the commands together, and return the last one's reply."""
        # Packed here, so that a bad argument fails only its own call.
        self._unsent.append(b"".join(map(pack, commands)))
        only_call = not self._pending
        result: AsyncResult[Any] = AsyncResult()
        self._pending += [None] * (len(commands) - 1)
        self._pending.append(result)
        if self._idle_channel and (only_call or len(self._unsent) == BATCH_SIZE):
            rest = self._idle_channel.send_nowait(b"".join(self._unsent))
            self._unsent = [rest] if rest else []
        if self._unsent:
            self._has_unsent.set()
        if self._connection_loop is None:
            self._connection_loop = gevent.spawn(self._run)
        reply = result.get()
        if isinstance(reply, Exception):
            # A copy: `reply` would hold its traceback, and so its callers' data, in a cycle with this frame.
            raise copy.copy(reply)
        return reply

    def reconnect(self) -> None:
        """Give up the connection, and fail the pending calls."""
        self._outdated.set()

    def close(self) -> None:
        if self._connection_loop is not None:
            self._connection_loop.kill()

    def _run(self) -> None:
        """Serve one connection until it fails, then fail the pending calls. The next call reconnects."""
        channel, greenlets = None, []
        cause: object = "closed"
        self._outdated.clear()
        try:
            channel = Channel(self._pool)
            greenlets = [
                gevent.spawn(_error_of, loop, channel) for loop in (self._write, self._read, self._watch)
            ]
            cause = gevent.wait(greenlets, count=1)[0].value
        except redis.RedisError as error:
            cause = error
        finally:
            gevent.killall(greenlets)
            self._idle_channel = None
            if channel:
                channel.close()
            pending, self._pending = self._pending, deque()
            self._unsent, self._connection_loop = [], None
            for result in filter(None, pending):
                result.set(redis.ConnectionError(str(cause)))

    def _write(self, channel: Channel) -> None:
        while self._has_unsent.wait():
            self._has_unsent.clear()
            commands, self._unsent, self._idle_channel = self._unsent, [], None
            channel.send(b"".join(commands))
            self._idle_channel = channel
            del commands  # or a large one would stay in memory until the next write

    def _read(self, channel: Channel) -> None:
        pending = self._pending
        while True:
            reply = channel.reply()
            self._reply_count += 1
            if (result := pending.popleft()) is not None:
                result.set(reply)
            del reply, result  # likewise, until the next reply

    def _watch(self, channel: Channel) -> None:
        # Four silent checks in a row are needed, so that one stall of this process is not a timeout.
        reply_count, silent = self._reply_count, 0
        while silent < 4:
            if self._outdated.wait(self._timeout / 4):
                raise redis.ConnectionError("The server is not the primary any more")
            silent = silent + 1 if self._pending and reply_count == self._reply_count else 0
            reply_count = self._reply_count
        raise redis.TimeoutError("Redis does not answer")


def _error_of(loop: Any, channel: Channel) -> Exception | None:
    try:
        loop(channel)
    except Exception as error:
        return error
    return None
