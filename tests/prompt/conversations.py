"""Conversations, and a stand-in for an engine's count, for the tests of llm_server.prompt."""

import random

from llm_server.config import CacheConfig, ModelConfig
from llm_server.generation import EngineInfo, Message, Request, Tool, ToolCall, Toolset
from llm_server.prompt.counting import Tokenizer, contents
from llm_server.prompt.prepare import prepare

WORDS = ["the", "river", "carries", "a", "small", "boat", "past", "old", "mills", "and", "into", "town"]
WEATHER = Toolset((Tool("weather", "Today's weather", {"type": "object", "properties": {"city": {}}}),))


def engine(context=4096, **changes):
    given = {"has_template": True, "counts": True, "stops_at_context": True, "template_tokens": 8} | changes
    return EngineInfo("llama.cpp", 2, context, "weights", **given)


class Count:
    """An engine that reads so many bytes as a token."""

    def __init__(self, bytes_per_token=4.0):
        self.bytes_per_token = bytes_per_token
        self.seen = []

    def size(self, call):
        texts, frames, _ = contents(call)
        return int(len("".join(texts).encode()) / self.bytes_per_token) + 4 * frames + 3

    def __call__(self, call):
        self.seen.append(self.size(call))
        return self.seen[-1]


def prepared(messages=(), *, engines=None, model=None, cache=None, count=None, tokenizer=None, **fields):
    options = {
        "max_output": fields.pop("max_output", None),
        "overflow_retries": fields.pop("overflow_retries", 0),
    }
    return prepare(
        Request("m", tuple(messages), **fields),
        ModelConfig(**model or {}),
        CacheConfig(**cache or {}),
        engines or [engine()],
        count=count,
        tokenizer=tokenizer or Tokenizer(),
        **options,
    )


def call_for(messages=(), **options):
    return prepared(messages, **options).work.calls[0]


def system(text):
    return Message.of("system", text)


def user(text):
    return Message.of("user", text)


def assistant(text):
    return Message.of("assistant", text)


def prose(label, size):
    words = random.Random(label).choices(WORDS, k=size // 3)
    return f"{label} {' '.join(words)}"[: max(size, len(label))]


def chat(turns, size=200):
    """A system message and so many exchanges, less the last reply."""
    messages = [system("Be brief.")]
    for turn in range(turns):
        messages += [user(prose(f"q{turn}", size)), assistant(prose(f"a{turn}", size))]
    return messages[:-1]


def step(label, size=200, calls=1):
    """An assistant message of tool calls, and their results."""
    made = tuple(ToolCall(f"{label}.{number}", "weather", '{"city": "Oslo"}') for number in range(calls))
    results = [Message("tool", (prose(call.id, size),), tool_call_id=call.id) for call in made]
    return [Message("assistant", tool_calls=made), *results]
