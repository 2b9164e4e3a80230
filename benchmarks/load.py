"""An HTTP client light enough not to be what a benchmark measures, and the statistics to report."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

_questions = itertools.count()


@dataclass
class Answer:
    sent: float
    status: int = 0
    head: bytes = b""
    body: bytearray = field(default_factory=bytearray)
    arrivals: list[float] = field(default_factory=list)  # of each read that held a token
    ended: float = 0

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    def header(self, name: str) -> str:
        return self.head.partition(f"\r\n{name}:".encode())[2].partition(b"\r")[0].decode().strip()

    def check(self, tokens: int) -> "Answer":
        """A gateway gets no credit for an error or a short reply."""
        if self.status != 200 or self.body.count(b" word") != tokens:
            raise RuntimeError(f"not a whole reply: {self.status} {bytes(self.body[-300:])!r}")
        return self


class Client(asyncio.Protocol):
    """One keep-alive connection."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._done: asyncio.Future[Answer] | None = None

    @classmethod
    async def open(cls, url: str, key: str = "") -> "Client":
        port = int(url.rpartition(":")[2])
        return (await asyncio.get_running_loop().create_connection(lambda: cls(key), "127.0.0.1", port))[1]

    def send(self, path: str, body: bytes = b"") -> asyncio.Future[Answer]:
        head = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: localhost\r\n"
            f"authorization: Bearer {self._key}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._done = asyncio.get_running_loop().create_future()
        self.answer = Answer(time.perf_counter())
        self._transport.write(head.encode() + body)
        return self._done

    async def chat(self, tokens: int, text: str = "", **fields: Any) -> Answer:
        """Unless `text` is given, no two questions are the same."""
        return (await self.send("/v1/chat/completions", chat_body(tokens, text, **fields))).check(tokens)

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionError("the server closed the connection"))

    def data_received(self, data: bytes) -> None:
        answer, now = self.answer, time.perf_counter()
        answer.body += data
        if b" word" in data:
            answer.arrivals.append(now)
        if not answer.status:
            head, found, body = answer.body.partition(b"\r\n\r\n")
            if not found:
                return
            answer.status, answer.head, answer.body = int(head[9:12]), bytes(head.lower()), body
            self._length = int(answer.header("content-length") or -1)
        if len(answer.body) == self._length or (self._length < 0 and answer.body.endswith(b"\r\n0\r\n\r\n")):
            answer.ended = now
            if self._done and not self._done.done():
                self._done.set_result(answer)


def chat_body(tokens: int, text: str = "", **fields: Any) -> bytes:
    text = text or f"Question {next(_questions)}: what is a good name for a small grey cat?"
    messages = [{"role": "user", "content": text}]
    return msgspec.json.encode({"model": "chat", "messages": messages, "max_tokens": tokens} | fields)


async def keep_asking(
    url: str,
    keys: Sequence[str],
    seconds: float,
    ask: Callable[[Client], Awaitable[Answer]],
    spread: float = 0,
) -> list[Answer]:
    """One client for each key asks again as soon as it has an answer. They start over `spread` seconds."""
    answers: list[Answer] = []
    clients = [await Client.open(url, key) for key in keys]
    deadline = time.perf_counter() + seconds

    async def run(number: int, client: Client) -> None:
        await asyncio.sleep(spread * number / len(keys))
        while time.perf_counter() < deadline:
            answers.append(await ask(client))
        client.close()

    await asyncio.gather(*[run(number, client) for number, client in enumerate(clients)])
    return answers


async def ask_once(url: str, key: str, tokens: int, **fields: Any) -> Answer:
    client = await Client.open(url, key)
    try:
        return await client.chat(tokens, **fields)
    finally:
        client.close()


def span(answers: Sequence[Answer]) -> float:
    return max(answer.ended for answer in answers) - min(answer.sent for answer in answers)


def gaps(answers: Sequence[Answer]) -> list[float]:
    return [later - earlier for answer in answers for earlier, later in itertools.pairwise(answer.arrivals)]


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def with_spread(values: Sequence[float]) -> str:
    """The median, and the least and the most unless they read the same."""
    median = statistics.median(values)
    digits = 0 if median >= 120 or median == 0 else 1 if median >= 1 else 2
    middle, least, most = (f"{value:,.{digits}f}" for value in (median, min(values), max(values)))
    return middle if least == most else f"{middle} ({least} to {most})"
