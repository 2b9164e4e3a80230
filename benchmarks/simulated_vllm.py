"""A simulated engine with vLLM's routes and costs, which can continue a reply.

It works in steps. A step writes one token for each running request and takes `pace`, and longer for each
prompt token that it reads, so one request's reading slows all the others. Blocks that are in its prefix cache
are not read. The Nth token of a reply is " wordN", also where a prompt ends in the reply so far.
"""

import asyncio
import itertools
import re
import sys
from collections import Counter, OrderedDict, deque

import msgspec

from benchmarks.simulated_engine import MODELS, OPENING, HttpConnection, Message, chunked, whole

BLOCK_TOKENS = 16
CHAT_EVENT = b'data: {"choices":[{"index":0,"delta":{"content":"%s"},"finish_reason":%s}]}\n\n'
TEXT_EVENT = b'data: {"choices":[{"index":0,"text":"%s","finish_reason":%s}]}\n\n'
USAGE = (
    b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
    b'"prompt_tokens_details":{"cached_tokens":%d}}'
)
_TOKEN = re.compile(r" ?\S+|\s")


class Settings(msgspec.Struct):
    slots: int = 4  # requests beyond them wait, first come first served
    pace: float = 0.025
    read_pace: float = 0.0001  # seconds for each prompt token
    read_per_step: int = 2048
    cache_tokens: int = 200_000


class Turn(Message):
    role: str


class Asked(msgspec.Struct):
    messages: list[Turn] = []
    prompt: str = ""
    continue_final_message: bool = False
    max_tokens: int = 16
    cache_salt: str = ""
    tokens: list[int] = []  # for /detokenize

    def pieces(self) -> list[str]:
        text = self.prompt + "".join(f"<{each.role}>\n{each.content}\n" for each in self.messages)
        if self.messages:
            text = text[:-1] if self.continue_final_message else text + "<assistant>\n"
        return _TOKEN.findall(text)


class Request:
    def __init__(self, asked: Asked, transport: asyncio.Transport) -> None:
        self.asked, self.transport = asked, transport
        self.pieces = asked.pieces()
        self.prompt_tokens = self.unread = len(self.pieces)
        self.cached = 0
        last = self.pieces[-1]
        self.numbers = itertools.count(int(last[5:]) + 1 if last.startswith(" word") else 0)

    def blocks(self) -> list[int]:
        """A name for each whole block, which stands for all the tokens up to its end."""
        names = [hash(self.asked.cache_salt)]
        for end in range(BLOCK_TOKENS, len(self.pieces), BLOCK_TOKENS):
            names.append(hash((names[-1], *self.pieces[end - BLOCK_TOKENS : end])))
        return names[1:]

    def write_token(self) -> bool:
        """Returns whether the reply goes on."""
        self.pieces.append(f" word{next(self.numbers)}")
        written = len(self.pieces) - self.prompt_tokens
        event, goes_on = CHAT_EVENT if self.asked.messages else TEXT_EVENT, written < self.asked.max_tokens
        data = chunked(event % (self.pieces[-1].encode(), b"null" if goes_on else b'"length"'))
        if not goes_on:
            usage = USAGE % (self.prompt_tokens, written, len(self.pieces), self.cached)
            data += chunked(b'data: {"choices":[],%s}\n\ndata: [DONE]\n\n' % usage) + b"0\r\n\r\n"
        self.transport.write(data)
        return goes_on


class Engine:
    def __init__(self) -> None:
        self.settings = Settings()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.cache: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.totals: Counter[str] = Counter()
        self.ids: dict[str, int] = {}

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        step_ends = loop.time()
        while True:
            self._fill_slots()
            step_ends += self.settings.pace + self._read_prompts() * self.settings.read_pace
            await asyncio.sleep(step_ends - loop.time())
            for request in self.running[:]:
                if request.transport.is_closing() or not (request.unread or request.write_token()):
                    self._release(request)

    def _fill_slots(self) -> None:
        while self.waiting and len(self.running) < self.settings.slots:
            request = self.waiting.popleft()
            cached = itertools.takewhile(self.cache.__contains__, request.blocks())
            request.cached = BLOCK_TOKENS * len(list(cached))
            request.unread -= request.cached
            self.totals.update(requests=1, prompt_tokens=request.prompt_tokens, cached_tokens=request.cached)
            self.running.append(request)

    def _read_prompts(self) -> int:
        read = 0
        for request in self.running:
            share = min(request.unread, self.settings.read_per_step - read)
            request.unread, read = request.unread - share, read + share
        return read

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        for name in reversed([] if request.unread else request.blocks()):
            self.cache[name] = None
            self.cache.move_to_end(name)
        while len(self.cache) * BLOCK_TOKENS > self.settings.cache_tokens:
            self.cache.popitem(last=False)


class Connection(HttpConnection):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine

    def answer(self, path: bytes, body: bytearray) -> None:
        try:
            self.transport.write(self._response(path, body))
        except msgspec.ValidationError:  # the gateway's probe with an image
            self.transport.write(whole(b'{"message":"not a multimodal model"}', b"400 Bad Request"))

    def _response(self, path: bytes, body: bytearray) -> bytes:
        engine, asked = self.engine, msgspec.json.decode(body or b"{}", type=Asked)
        match path:
            case b"/v1/chat/completions" if not body:  # the gateway's probe for the model's task
                return whole(b"{}", b"405 Method Not Allowed")
            case b"/v1/chat/completions" | b"/v1/completions":
                engine.waiting.append(Request(asked, self.transport))
                return OPENING
            case b"/tokenize":
                ids = [engine.ids.setdefault(piece, len(engine.ids)) for piece in asked.pieces()]
                return whole(msgspec.json.encode({"count": len(ids), "tokens": ids}))
            case b"/detokenize":
                pieces = list(engine.ids)
                return whole(msgspec.json.encode({"prompt": "".join(pieces[id] for id in asked.tokens)}))
            case b"/totals":
                return whole(msgspec.json.encode(engine.totals))
            case b"/settings":
                engine.settings = msgspec.json.decode(body, type=Settings)
                return whole(b"{}")
            case b"/v1/models" | b"/health":
                return whole(MODELS)
        return whole(b"{}", b"404 Not Found")


async def serve(port: int) -> None:
    engine = Engine()
    await asyncio.get_running_loop().create_server(lambda: Connection(engine), "127.0.0.1", port)
    await engine.run()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
