"""An OpenAI-compatible engine that costs as little as Python allows, so that a gateway's own cost shows.

It writes `max_tokens` tokens and counts a word of the prompt as a token. POST /settings takes `slots`
(requests beyond them wait, first come first served), `pace` (seconds a token), and `hold` (start none).
"""

import asyncio
import base64
import sys
from collections import deque

import msgspec

HEAD = b'{"id":"chatcmpl-1","object":"%s","created":1,"model":"chat","choices":'
CHUNK = b"data: " + HEAD % b"chat.completion.chunk"
USAGE = b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}'
MODELS = b'{"object":"list","data":[{"id":"chat","object":"model","created":1,"owned_by":"nobody"}]}'
COMPLETION = b'data: {"choices":[{"index":0,"text":" word","finish_reason":"length"}]}\n\ndata: [DONE]\n\n'
EMBEDDING = b'{"data":[{"embedding":"%s"}]}' % base64.b64encode(b"\0\0\x80\x3c" * 4096)  # 4,096 dimensions


def chunked(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole(body: bytes, status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
        status,
        len(body),
        body,
    )


OPENING = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
# LiteLLM ends a stream that repeats one token.
TOKENS = [
    chunked(CHUNK + b'[{"index":0,"delta":{"content":" word%d"},"finish_reason":null}]}\n\n' % (n % 10))
    for n in range(4096)
]
FINISH = chunked(CHUNK + b'[{"index":0,"delta":{},"finish_reason":"length"}]}\n\n')


class Settings(msgspec.Struct):
    slots: int = 1_000_000
    pace: float = 0
    hold: bool = False


class Message(msgspec.Struct):
    content: str


class Asked(msgspec.Struct):
    messages: list[Message]
    max_tokens: int = 16
    stream: bool = False


class Engine:
    def __init__(self) -> None:
        self.settings = Settings()
        self.waiting: deque[Connection] = deque()
        self.running = 0

    def fill_slots(self) -> None:
        while self.waiting and self.running < self.settings.slots and not self.settings.hold:
            self.running += 1
            self.waiting.popleft().begin()


class HttpConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.buffer = bytearray()

    def answer(self, path: bytes, body: bytearray) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        end = self.buffer.find(b"\r\n\r\n")
        head = bytes(self.buffer[:end])
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        if end < 0 or len(self.buffer) < end + 4 + length:
            return
        body, self.buffer = self.buffer[end + 4 :], bytearray()
        self.answer(head.split(b" ", 2)[1], body)


class Connection(HttpConnection):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self.loop = asyncio.get_running_loop()

    def answer(self, path: bytes, body: bytearray) -> None:
        if path == b"/v1/chat/completions":
            self.asked = msgspec.json.decode(body, type=Asked)
            self.engine.waiting.append(self)
        elif path == b"/settings":
            self.engine.settings = msgspec.json.decode(body, type=Settings)
            self.transport.write(whole(b"{}"))
        else:
            known = {b"/v1/models": MODELS, b"/health": b"{}", b"/v1/embeddings": EMBEDDING}
            known[b"/v1/completions"] = COMPLETION
            self.transport.write(whole(known[path]) if path in known else whole(b"{}", b"404 Not Found"))
        self.engine.fill_slots()

    def begin(self) -> None:
        self.began, self.pace, self.written = self.loop.time(), self.engine.settings.pace, 0
        if not self.pace:
            self.end(OPENING + b"".join(TOKENS[: self.asked.max_tokens]))
        elif self.asked.stream:
            self.loop.call_at(self.began + self.pace, self.write_token)
        else:
            self.loop.call_at(self.began + self.pace * self.asked.max_tokens, self.end, b"")

    def write_token(self) -> None:
        data = TOKENS[self.written] if self.written else OPENING + TOKENS[0]
        self.written += 1
        if self.written == self.asked.max_tokens or self.transport.is_closing():
            self.end(data)
        else:
            self.transport.write(data)
            self.loop.call_at(self.began + self.pace * (self.written + 1), self.write_token)

    def end(self, unsent: bytes) -> None:
        read, written = (
            sum(each.content.count(" ") + 1 for each in self.asked.messages),
            self.asked.max_tokens,
        )
        usage = USAGE % (read, written, read + written)
        if self.asked.stream:
            data = unsent + FINISH + chunked(CHUNK + b"[],%s}\n\ndata: [DONE]\n\n" % usage) + b"0\r\n\r\n"
        else:
            message = b'{"role":"assistant","content":"%s"}' % (b" word" * written)
            choices = b'[{"index":0,"message":%s,"finish_reason":"length"}]' % message
            data = whole(HEAD % b"chat.completion" + choices + b",%s}" % usage)
        if not self.transport.is_closing():
            self.transport.write(data)
        self.engine.running -= 1
        if self.pace:
            self.engine.fill_slots()


async def serve(port: int) -> None:
    engine = Engine()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(engine), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
