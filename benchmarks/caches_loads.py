"""The clients of benchmarks.caches, and the two ways in which they reach the engine."""

import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import requests

from llm_server.pipeline.documents import DEFAULT_INSTRUCTIONS
from tests.support.gateway import sse_data, streamed_text

# Each is one token, with a space before it.
WORDS = """the a of and to in is was for on with as by at from that this it not or be are have had we you they
will would can could should time year people way day man thing woman life child world school state family
student group country problem hand part place case week company system program question work number night
home water room mother area money story fact month right study book eye job word business issue side kind head
house service friend father power hour game line end member law car city name team minute idea body"""
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TURN_TOKENS = 5  # what the template puts around a message


@dataclass(frozen=True)
class Sizes:
    scale: float

    def __call__(self, tokens):
        return max(2, round(tokens * self.scale))


@dataclass(frozen=True)
class Answer:
    text: str
    prompt: int
    cached: int
    written: int
    id: str = ""
    source: str = ""  # "hit", or "document" for the request that makes a document cache
    slid: bool = False  # its client dropped old turns to make it fit

    @property
    def hit(self):
        return self.source == "hit"

    @property
    def evaluated(self):
        return 0 if self.hit else self.prompt - self.cached


def prose(rng, tokens):
    words = WORDS.split()
    return "".join("." if at % 12 == 11 else f" {rng.choice(words)}" for at in range(max(tokens, 1))).strip()


def message(role, content):
    return {"role": role, "content": content}


class Side:
    def __init__(self, url, size, key=""):
        self.url, self.size, self.key = url, size, key
        self.fields = {"max_tokens": size(32), "ignore_eos": True, "temperature": 0}

    def post(self, path, body):
        """Like the SDKs, it tries again while the engine is said to be down."""
        deadline = time.monotonic() + 30
        while True:
            headers = {"authorization": f"Bearer {self.key}"}
            response = requests.post(self.url + path, json=body, headers=headers, timeout=1800)
            if response.status_code != 503 or time.monotonic() > deadline:
                assert response.ok, response.text
                return response
            time.sleep(0.1)

    def answer(self, path, body, slid=False):
        response = self.post(path, body)
        if body.get("stream"):
            events = [event for event in sse_data(response) if event != "[DONE]"]
            text, usage = streamed_text(events), events[-1]["usage"]
        else:
            text, usage = response.json().get("completion", ""), response.json()["usage"]
        return Answer(
            text,
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
            response.headers.get("x-request-id", ""),
            "hit" if response.headers.get("x-cache") == "hit" else "",
            slid,
        )

    def chat(self, messages, slid=False):
        body = {"model": "chat", "messages": messages} | STREAMED | self.fields
        return self.answer("/v1/chat/completions", body, slid)


class ThroughGateway(Side):
    def load(self, document):
        body = {"name": "manual", "documents": [{"id": "manual", "text": document}]}
        return replace(self.answer("/v1/document-caches", body), source="document")

    def ask(self, question):
        return self.answer("/v1/document-caches/manual/query", {"query": question} | self.fields)


class Direct(Side):
    def chat(self, messages):
        """The window slides: the oldest turns go until the prompt and its reply fit."""
        kept = list(messages)
        may_overflow = sum(len(each["content"]) for each in kept) > 2 * self.size(2048)
        while may_overflow and self._count(kept) + self.size(32) > self.size(2048):
            del kept[1:3]
        return super().chat(kept, len(kept) < len(messages))

    def load(self, document):
        self._system = f'{DEFAULT_INSTRUCTIONS}\n\n<document id="manual">\n{document}\n</document>'
        return Answer("", 0, 0, 0)

    def ask(self, question):
        return self.chat([message("system", self._system), message("user", question)])

    def _count(self, messages):
        prompt = self.post("/apply-template", {"messages": messages}).json()["prompt"]
        return len(self.post("/tokenize", {"content": prompt, "parse_special": True}).json()["tokens"])


# A kind of client is a generator of its answers, each asked for when the last has come.


def agent(side, rng):
    """The test model's template drops tools, so on both sides their list is part of the system text."""
    size = side.size
    tools = [{"name": f"tool{number}", "description": prose(rng, 36)} for number in range(size(500) // 50)]
    system = f"{prose(rng, size(1000) - 50 * len(tools))}\n{json.dumps(tools)}"
    yield from _conversation(side, rng, [message("system", system)])


def chat(side, rng):
    size = side.size
    messages = [message("system", prose(rng, size(30)))]
    for _ in range(15):
        messages += [_user_turn(side, rng), message("assistant", prose(rng, size(32)))]
    yield from _conversation(side, rng, messages)


def reader(side, rng):
    questions = [f"{prose(rng, side.size(16))}?" for _ in range(5)]
    yield side.load(prose(rng, side.size(1500)))
    yield from map(side.ask, [*questions, questions[0]])


def stranger(side, rng):
    """Nothing can be reused, yet each prompt looks like a conversation, which is worth saving."""
    while True:
        texts = [prose(rng, side.size(tokens)) for tokens in (300, 100, 50, 50)]
        yield side.chat(list(map(message, ("system", "user", "assistant", "user"), texts)))


def questioner(side, rng):
    """With no system message, the template writes one of its own."""
    while True:
        yield side.chat([message("user", prose(rng, side.size(20)))])


def _conversation(side, rng, messages):
    while True:
        messages.append(_user_turn(side, rng))
        yield (answer := side.chat(messages))
        messages.append(message("assistant", answer.text))


def _user_turn(side, rng):
    """With a reply, it makes a turn of 100 tokens."""
    return message("user", prose(rng, side.size(100) - side.size(32) - 2 * TURN_TOKENS))


class Client(NamedTuple):
    answers: Iterator[Answer]
    requests: int  # in the whole load


def clients(kinds, new_side):
    return [Client(kind(new_side(), random.Random(seed)), count) for seed, (kind, count) in enumerate(kinds)]


MIXED = [(agent, 8)] * 3 + [(chat, 12)] * 3 + [(reader, 7)] * 2
MIXED_ROUNDS = 6
