"""A fake engine that speaks a real engine's wire format, for quick tests and faults.

    with ScriptedEngine(kind="llama.cpp", slots=2, context=2048) as engine:
        engine.reply = ["Hel", "lo"]          # pieces, one token each; a str is cut into tokens
        engine.reply = lambda request: ...    # a function of the Seen request, giving any of these
        engine.reply = Reply("Hi", reasoning="Hm", tool_calls=[("add", '{"a": 1}')])
        engine.reply = itertools.repeat(" x") # goes on until max_tokens or the context ends it
        engine.pace = 0.02                    # seconds before each token
        engine.hold(); ...; engine.release()  # requests take a slot and wait; hold(after=2) after 2 tokens
        engine.fault = "cut"                  # one of FAULTS, after `fault_after` tokens, until set to None
        engine.faults = ["500", "cut"]        # one for each of the next generation requests
        engine.stop(); engine.start()         # down, then up on the same port with empty slots

The other kinds are openai, vllm, sglang, lightllm and ollama.
Every option in `Options` is a keyword of the constructor and an attribute that a test may change.
It honours max_tokens, stop strings and logprobs, and ignores samplers and constraints.

To look at: `.url`; `.requests` (a `Seen` for each generation or embedding: .path, .body, .headers, .prompt
as rendered, .tokens, .slot, .cached); `.running`; `.peak`; `.cancelled`; `.completed`; `.evaluated` (prompt
tokens not reused); `.actions` ((action, slot, filename) for each save, restore and erase); `.paths` (of every
request); `.count(text)`. `running` and `peak` count requests that wait for a slot too, so `peak <= slots`
shows that the engine never got too many. A token is a word of up to 8 letters with the space before it, or
one other character. Saving needs `state_dir`; like the real engine, a restore does not check `weights`.

As a process, `python -m tests.support.scripted --port 0 --slots 2 --pace 0.02` prints its URL. There,
GET /scripted gives the counters and request bodies, and POST /scripted sets options from a JSON object,
in which {"hold": 0} holds and {"hold": null} releases.
"""

import argparse
import importlib
import itertools
import json
import re
import threading
import time
import zlib
from dataclasses import dataclass, field, fields
from typing import Any

from tests.support import scripted_tasks
from tests.support.scripted_http import Gone, Refused, Server

FAULTS = {
    "loading": "every route answers 503",
    "frozen": "no route answers",
    "500": "generation answers 500",
    "silent": "generation sends nothing more",
    "chatter": "generation sends only comment lines",
    "cut": "the socket closes",
    "ended": "the HTTP body ends properly, with no last event",
    "error": "an error event",
    "garbage": "an event that is not JSON",
}
CONTROL = ("<s>", "<|im_start|>", "<|im_end|>")
END_OF_THOUGHT = "\x1f"  # in a prompt; it is no token, since a scripted reply spends none on it either
_TOKEN = re.compile("|".join(map(re.escape, CONTROL)) + r"| ?[A-Za-z0-9]{1,8}|.", re.DOTALL)
_PLAIN = re.compile(r" ?[A-Za-z0-9]{1,8}|.", re.DOTALL)


@dataclass
class Reply:
    text: Any = ()
    reasoning: Any = ()
    tool_calls: Any = ()  # (name, arguments as JSON text)


@dataclass
class Seen:
    path: str
    body: dict
    headers: dict
    prompt: str
    tokens: list
    slot: int = -1
    cached: int = 0
    written: int = 0
    finish: str = "stop"
    stop: str = ""


@dataclass
class Options:
    kind: str = "llama.cpp"
    slots: int = 2
    context: int = 2048
    port: int = 0
    model: str = "scripted"
    weights: str = "one"  # another value gives another fingerprint
    reply: Any = "Hello from the scripted engine."
    pace: float = 0.0
    has_template: bool = True
    has_tools: bool = False
    prefills: bool = True  # False: a last assistant message is a finished turn
    vision: bool = False
    task: str = "chat"  # or embedding, rerank or transcription
    embeds: bool = True
    infills: bool = False  # llama.cpp: the model has fill-in-the-middle tokens
    dimensions: int = 8  # of an embedding; a multiple of 8
    adds_bos: bool = False
    asleep: Any = None  # vLLM; None: it has no routes for sleeping
    state_dir: Any = ""
    restores_help: bool = True  # False: a restore succeeds and nothing is reused, as on hybrid models
    api_key: str = ""
    tls: Any = None  # an ssl.SSLContext
    comments: bool = False  # a comment line before each event
    bytewise: bool = False  # each byte in a packet of its own
    fault: Any = None
    fault_after: int = 1
    faults: list = field(default_factory=list)
    routes: dict = field(default_factory=dict)  # by path, over those of its kind; None takes one away


class ScriptedEngine(Options):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.requests, self.actions, self.paths = [], [], []
        self.running = self.peak = self.cancelled = self.completed = self.evaluated = 0
        self.connections = self.starts = 0
        self.spellings = dict(enumerate(CONTROL))
        self.changed = threading.Condition()
        self._held_after = None
        self._server = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def start(self):
        self.held = [[] for _ in range(self.slots)]  # the tokens in each slot
        self._salts = [None] * self.slots
        self._busy = set()
        self.starts += 1
        self._server = Server(self, scripted_tasks.routes_for(self, _routes(self.kind)))
        self.port = self._server.server_address[1]

    def stop(self):
        if self._server:
            self._server.stop()
            self._server = None

    def hold(self, after=0):
        self._held_after = after

    def release(self):
        self._held_after = None

    def tokenize(self, text, special=True, begin=False):
        pieces = (_TOKEN if special else _PLAIN).findall(text)
        if END_OF_THOUGHT in text:
            pieces = [piece for piece in pieces if piece != END_OF_THOUGHT]
        ids = {}
        for piece in set(pieces):
            ids[piece] = CONTROL.index(piece) if piece in CONTROL else 1000 + zlib.crc32(piece.encode()) // 4
            self.spellings[ids[piece]] = piece
        return [*([0] if begin and self.adds_bos else []), *map(ids.get, pieces)]

    def detokenize(self, ids):
        return "".join(self.spellings.get(token, "word") for token in ids)

    def count(self, text):
        return len(self.tokenize(text))

    def render(self, body):
        """ChatML, with the tools first if the template has them."""
        turns = [("tools", json.dumps(body["tools"]))] if self.has_tools and body.get("tools") else []
        for message in body["messages"]:
            content = message.get("content") or ""
            if not isinstance(content, str):
                if not self.vision and any("image_url" in part for part in content):
                    raise Refused(500, "image input is not supported")
                content = "".join(part.get("text", "<image>") for part in content)
            calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
            turns.append((message["role"], content + calls))
        text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
        if begun := self._begun_reply(body):
            start = text.rindex("<|im_start|>assistant\n") + len("<|im_start|>assistant\n")
            return text[:start] + END_OF_THOUGHT.join(
                filter(None, map(begun.get, ("reasoning_content", "content")))
            )
        return text + "<|im_start|>assistant\n"

    def _begun_reply(self, body):
        """The last message, if this kind of engine would write on from it."""
        last = (body.get("messages") or [{}])[-1]
        prefills = self.prefills and (self.kind == "llama.cpp" or body.get("continue_final_message"))
        return last if prefills and last.get("role") == "assistant" and not last.get("tool_calls") else None

    def see(self, http, prompt, begin=True):
        """Record a request whose prompt is text or token ids."""
        tokens = self.tokenize(prompt, begin=begin) if isinstance(prompt, str) else list(prompt)
        text = prompt if isinstance(prompt, str) else self.detokenize(tokens)
        seen = Seen(http.path, http.body, http.headers, text, tokens)
        self.requests.append(seen)
        return seen

    def run(self, http, seen, limit=None, stops=(), slot=-1, reuse=True, salt=None, script=None):
        """Yield (kind, piece) for each token while holding a slot. A kind is text, reasoning or a call."""
        with self.changed:
            fault = self.faults.pop(0) if self.faults else self.fault
            if fault == "500":
                raise Refused(500, "scripted failure")
            self.running += 1
            self.peak = max(self.peak, self.running)
        try:
            http.wait(lambda: self._take(seen, slot, reuse, salt), self.changed)
            unread = []  # An engine never reads the last token that it wrote.
            room = self.context - len(seen.tokens)
            limit = room if limit is None or limit < 0 else min(max(limit, 1), room)
            for kind, piece in _until(stops, seen, self._script(seen) if script is None else script):
                if seen.written >= limit:
                    seen.finish = "length"
                    break
                self._pause(http, seen, fault)
                seen.written += 1
                self.held[seen.slot] += unread
                unread = self.tokenize(piece)
                yield kind, piece
            if fault:
                http.fail(fault)
            self.completed += 1
        except (Gone, GeneratorExit):
            self.cancelled += 1
            raise
        finally:
            with self.changed:
                self.running -= 1
                self._busy.discard(seen.slot)
                self.changed.notify_all()

    def _take(self, seen, slot, reuse, salt):
        wanted = range(self.slots) if slot < 0 else [slot % self.slots]
        shared = {
            each: _common(self.held[each], seen.tokens[:-1]) if reuse and self._salts[each] == salt else 0
            for each in wanted
            if each not in self._busy
        }
        if not shared:
            return False
        seen.slot = max(shared, key=lambda each: (shared[each], -len(self.held[each])))
        seen.cached = shared[seen.slot]
        self.evaluated += len(seen.tokens) - seen.cached
        self._busy.add(seen.slot)
        self.held[seen.slot], self._salts[seen.slot] = list(seen.tokens), salt
        return True

    def _pause(self, http, seen, fault):
        if self._held_after is not None:
            http.wait(lambda: self._held_after is None or seen.written < self._held_after)
        if self.pace:
            due = time.monotonic() + self.pace
            http.wait(lambda: time.monotonic() >= due, step=min(self.pace, 0.02))
        if fault and seen.written >= self.fault_after:
            http.fail(fault)

    def _script(self, seen):
        reply = self.reply(seen) if callable(self.reply) else self.reply
        if isinstance(reply, dict):
            reply = Reply(**reply)
        elif not isinstance(reply, Reply):
            reply = Reply(reply)
        parts = [("reasoning", reply.reasoning), ("text", reply.text)]
        parts += [((index, name), arguments) for index, (name, arguments) in enumerate(reply.tool_calls)]
        for kind, pieces in parts:
            pieces = _TOKEN.findall(pieces) if isinstance(pieces, str) else pieces
            yield from zip(itertools.repeat(kind), self._not_yet_written(seen, kind, pieces))

    def _not_yet_written(self, seen, kind, pieces):
        """A prompt that ends with the start of a scripted reply gets the rest of it."""
        if not isinstance(pieces, list) or kind not in ("text", "reasoning"):
            return pieces
        if seen.body.get("messages"):
            begun = self._begun_reply(seen.body) or {}
            thought = begun.get("reasoning_content") or begun.get("reasoning")
            written = (begun.get("content") if kind == "text" else thought) or ""
        else:
            written = seen.prompt[1:]
        whole = "".join(pieces) if written else ""
        at = written.rfind(pieces[0]) if whole else -1
        if at < 0 or not whole.startswith(written[at:]):
            return pieces
        skipped, ends = len(written) - at, itertools.accumulate(map(len, pieces))
        return [
            piece[max(skipped - end, -len(piece)) :]
            for piece, end in zip(pieces, ends, strict=True)
            if end > skipped
        ]

    def control(self, changes):
        for name, value in changes.items():
            setattr(self, "_held_after" if name == "hold" else name, value)
        counters = ("running", "peak", "cancelled", "completed", "evaluated", "actions")
        return {name: getattr(self, name) for name in counters} | {
            "requests": [r.body for r in self.requests]
        }


def _until(stops, seen, script):
    """End at a stop string, holding back text that may be the start of one, as engines do."""
    pending = ""
    for kind, piece in script:
        if kind != "text" or not stops:
            yield kind, piece
            continue
        pending += piece
        if found := [(pending.find(stop), stop) for stop in stops if stop in pending]:
            at, stop = min(found)
            yield kind, pending[:at]
            seen.stop = stop
            return
        if any(
            pending.endswith(stop[:size]) for stop in stops for size in range(1, len(stop))[: len(pending)]
        ):
            yield kind, ""
        else:
            yield kind, pending
            pending = ""
    if pending:
        yield "text", pending


def _common(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _routes(kind):
    return importlib.import_module(f"tests.support.scripted_{kind.removesuffix('.cpp')}").ROUTES


def main():
    parser = argparse.ArgumentParser(description="A fake engine.")
    for option in fields(Options):
        flag = "--" + option.name.replace("_", "-")
        if isinstance(option.default, bool):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=option.default)
        elif isinstance(option.default, str | int | float):
            parser.add_argument(flag, type=type(option.default), default=option.default)
    with ScriptedEngine(**vars(parser.parse_args())) as engine:
        print(engine.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
