"""One connection to Redis that all the greenlets of a process share.

A lone command leaves at once, and those that come while others are under way leave together. redis-py's
pool spends five system calls on each command, which was a quarter of a request's cost. It still connects.
"""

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

from llm_server.sockets import send_all

Argument = bytes | str | int | float
Command = tuple[Argument, ...]
pack: Callable[[Command], bytes] = hiredis.pack_command  # type: ignore[assignment]
BATCH = 8  # calls that leave without waiting for more, so that Redis works on them while this process goes on


class Channel:
    """An open connection with no time limit. An error that Redis answers with is a reply like any other."""

    def __init__(self, pool: Any) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._connection.connect()
        self._socket = self._connection._sock
        self._socket.settimeout(None)
        self._hub: Any = gevent.get_hub()
        # Waiting first spares a read that would fail. TLS may hold data that the socket no longer shows.
        plain = not isinstance(self._socket, ssl.SSLSocket)
        self._readable = self._hub.loop.io(self._socket.fileno(), 1) if plain else None
        self._parser = hiredis.Reader(replyError=BaseParser.parse_error, protocolError=redis.ConnectionError)

    def send(self, data: bytes) -> None:
        send_all(self._socket, data)

    def offer(self, data: bytes) -> bytes:
        """Send what can go without waiting, and return the rest. An error is left for `send` to meet."""
        if self._readable is not None:  # TLS cannot do that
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


class Wire:
    """If Redis is silent for `timeout` seconds, or the connection breaks, every call under way fails."""

    def __init__(self, pool: Any, timeout: float) -> None:
        self._pool = pool
        self._timeout = timeout
        self._unsent: list[bytes] = []
        self._awaited: deque[AsyncResult[Any] | None] = deque()  # None: nobody wants that reply
        self._idle: Channel | None = None  # the connection, unless the writer is in the middle of a write
        self._answered = 0
        self._wake = Event()
        self._session: Any = None

    def call(self, *commands: Command) -> Any:
        """Send the commands together, and return the last one's reply."""
        # Packed here, so that an argument that cannot be sent fails its own call alone.
        self._unsent.append(b"".join(map(pack, commands)))
        alone = not self._awaited
        result: AsyncResult[Any] = AsyncResult()
        self._awaited += [None] * (len(commands) - 1)
        self._awaited.append(result)
        if self._idle and (alone or len(self._unsent) == BATCH):
            rest = self._idle.offer(b"".join(self._unsent))
            self._unsent = [rest] if rest else []
        if self._unsent:
            self._wake.set()
        if self._session is None:
            self._session = gevent.spawn(self._run)
        reply = result.get()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        if self._session is not None:
            self._session.kill()

    def _run(self) -> None:
        """Keep one connection until something goes wrong with it."""
        channel, parts = None, []
        problem: object = "closed"
        try:
            channel = Channel(self._pool)
            parts = [gevent.spawn(_caught, part, channel) for part in (self._write, self._read, self._watch)]
            problem = gevent.wait(parts, count=1)[0].value
        except redis.RedisError as error:
            problem = error
        finally:
            gevent.killall(parts)
            self._idle = None
            if channel:
                channel.close()
            awaited, self._awaited, self._unsent, self._session = self._awaited, deque(), [], None
            for result in filter(None, awaited):
                result.set(redis.ConnectionError(str(problem)))

    def _write(self, channel: Channel) -> None:
        while self._wake.wait():
            self._wake.clear()
            commands, self._unsent, self._idle = self._unsent, [], None
            channel.send(b"".join(commands))
            self._idle = channel

    def _read(self, channel: Channel) -> None:
        awaited = self._awaited
        while True:
            reply = channel.reply()
            self._answered += 1
            if (result := awaited.popleft()) is not None:
                result.set(reply)

    def _watch(self, channel: Channel) -> None:
        # Counted in several steps, so that one stall of this process is not blamed on Redis.
        answered, silent = self._answered, 0
        while silent < 4:
            gevent.sleep(self._timeout / 4)
            silent = silent + 1 if self._awaited and answered == self._answered else 0
            answered = self._answered
        raise redis.TimeoutError("Redis does not answer")


def _caught(part: Any, channel: Channel) -> Exception | None:
    try:
        part(channel)
    except Exception as error:
        return error
    return None
