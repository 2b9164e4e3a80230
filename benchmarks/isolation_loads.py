"""The heavy and the wrong requests that benchmarks/isolation.py sends. Each load checks what it gets back."""

import gzip
import http.client
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from msgspec.json import encode

from benchmarks.systems import System, set_engine

MB = 10**6
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
CLIENT_TIMEOUT = 2  # seconds


@dataclass
class Sender:
    """One account. Its models are "small" (a scripted llama.cpp) and "large", which `engine` serves."""

    system: System
    engine: System
    key: str

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", int(self.system.url.rpartition(":")[2])), timeout=300)

    def start(self, path: str, body: bytes, header: str = "", unsent: int = 0) -> socket.socket:
        client = self.connect()
        head = f"POST {path} HTTP/1.1\r\nx-api-key: {self.key}\r\ncontent-length: {len(body)}\r\n{header}\r\n"
        client.sendall(head.encode())
        client.sendall(memoryview(body)[: len(body) - unsent])
        return client

    def post(self, path: str, body: bytes, status: int, header: str = "", pause: float = 0) -> int:
        """Returns the larger of the body's size and the reply's. `pause` follows each 100 KB that is read."""
        with self.start(path, body, header) as client, closing(http.client.HTTPResponse(client)) as reply:
            reply.begin()
            if reply.status != status:
                raise RuntimeError(f"{reply.status}, not {status}: {reply.read(300)!r}")
            size = 0
            while data := reply.read(100_000):
                size += len(data)
                time.sleep(pause)
            if reply.length:
                raise RuntimeError(f"the reply was cut off after {size} bytes")
            return max(size, len(body))


Load = Callable[[Sender], int]  # returns the most bytes that it had under way at once


def loads() -> Iterator[tuple[str, Load]]:
    """Each body is made before its load starts, so that making it delays no measurement."""
    prompt = _chat("small", "word " * 6 * MB)
    yield "Thirty 30 MB prompts, refused", _posting(CHAT, prompt, 400, times=30)
    yield "The same, as bad JSON", _posting(CHAT, prompt[:-1], 400, times=30)
    yield "The same, broken off", partial(_broken_off, prompt)
    yield "A 30 MB prompt, served", _posting(CHAT, _chat("large", "w" * 30 * MB), 200)

    prompts = {"model": "small", "prompt": ["a"] * 2048, "max_tokens": 1, "temperature": 0}
    labels = {"guided_choice": [f"the label number {number}" for number in range(12_000)]}
    yield "2,048 prompts and 12,000 choices", _posting(COMPLETIONS, encode(prompts | labels), 200)
    stops = {"stop": [f"{number:01000}" for number in range(64)]}
    yield "2,048 prompts and 64 long stop strings", _posting(COMPLETIONS, encode(prompts | stops), 200)
    yield "Four of 2,048 embeddings in 4,096 dimensions", _embeddings

    hi = b'"model":"small","messages":[{"role":"user","content":"Hi"}]'
    tool = b'{"type":"function","function":{"name":"f","description":"%b"}},' % (b"word " * 20)
    for name, path, template, item in (
        ("`{}` items", RESPONSES, b'{"input":[%b{}]}', b"{},"),
        ("schema", CHAT, b'{%b,"guided_json":{"anyOf":[%%b{}]}}' % hi, b'{"type":"string"},'),
        ("tools", CHAT, b'{%b,"tools":[%%b{}]}' % hi, tool),
        ("token ids", COMPLETIONS, b'{"prompt":[%b1]}', b"1234,"),
    ):
        yield f"31 MB of {name}", _posting(path, template % (item * (31 * MB // len(item))), 400)

    ids = encode({"model": "small", "prompt": [1234] * 1_199_000})
    yield "Token ids, just within `max_json_values`", _posting(COMPLETIONS, ids, 400)
    for name, count, status in (("One object's keys", 599_000, 400), ("24 objects' keys", 24_950, 200)):
        objects = [dict.fromkeys(map(str, range(at, at + count)), "") for at in range(0, 598_000, count)]
        keys = [{"role": "user", "content": "Hi", "audio": each} for each in objects]
        keys += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Hi"}]
        yield f"{name}, likewise", _posting(CHAT, encode({"model": "small", "messages": keys}), status)
    turns = [{"role": role, "content": "A short line of talk."} for role in ("assistant", "user")] * 100_000
    yield (
        "200,000 short messages, trimmed",
        _posting(CHAT, encode({"model": "small", "messages": turns}), 200),
    )
    items = encode({"model": "small", "input": turns})
    yield "The same, as a stored response", _posting(RESPONSES, items, 200)

    repeated = {"model": "large", "prompt": "w" * 10 * MB, "echo": True, "n": 16, "max_tokens": 1}
    yield "A 10 MB prompt, echoed 16 times", partial(_echoed, repeated | {"temperature": 0})

    yield "6,000 pipelined GETs", _pipelined
    yield "Twelve queued 31 MB requests", partial(_queued, _chat("large", "w" * 31 * MB))
    echo = encode({"model": "large", "input": "Hi", "instructions": "w" * 17 * MB, "max_output_tokens": 1})
    yield "A slow reader of a 17 MB reply", lambda sender: sender.post(RESPONSES, echo, 200, pause=0.03)
    packed = gzip.compress(prompt)
    yield "30 MB in gzip", lambda sender: sender.post(CHAT, packed, 415, "content-encoding: gzip\r\n")


def _chat(model: str, text: str) -> bytes:
    return encode({"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1})


def _posting(path: str, body: bytes, status: int, times: int = 1) -> Load:
    return lambda sender: max(sender.post(path, body, status) for _ in range(times))


def _broken_off(body: bytes, sender: Sender) -> int:
    for _ in range(30):
        sender.start(CHAT, body, unsent=1).close()
    return len(body)


def _embeddings(sender: Sender) -> int:
    def embed(number: int) -> int:
        body = {"model": "large", "input": [f"{number} {each}" for each in range(2048)]}
        return sender.post("/v1/embeddings", encode(body | {"encoding_format": "base64"}), 200)

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(embed, range(4)))


def _echoed(fields: dict[str, object], sender: Sender) -> int:
    """Whole, and then as a stream from the cache, whose events all come at once."""
    for stream in (False, True):
        body = encode(fields | {"stream": stream})
        if (size := sender.post(COMPLETIONS, body, 200)) < 15 * len(body):
            raise RuntimeError("the prompt was not echoed")
    return size


def _pipelined(sender: Sender) -> int:
    data = b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\n" * 6000
    with sender.connect() as client, client.makefile("rb") as replies, ThreadPoolExecutor(1) as pool:
        pool.submit(client.sendall, data)
        answered = 0
        while answered < 6000:
            if not (line := replies.readline()):
                raise RuntimeError(f"only {answered} were answered")
            answered += b"HTTP/1.1 401" in line
    return len(data)


def _queued(body: bytes, sender: Sender) -> int:
    """They come at once while the engine starts nothing. Each then runs, unless the queue had no room."""
    set_engine(sender.engine, hold=True)
    with ThreadPoolExecutor(12) as pool, ExitStack() as stack:
        clients = [stack.enter_context(each) for each in pool.map(partial(sender.start, CHAT), [body] * 12)]
        time.sleep(5)
        set_engine(sender.engine)
        statuses = [client.recv(12, socket.MSG_WAITALL)[-3:] for client in clients]
    if b"200" not in statuses or set(statuses) - {b"200", b"429"}:
        raise RuntimeError(f"the statuses were {statuses}")
    return 12 * len(body)
