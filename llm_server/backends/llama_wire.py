"""What llama-server's own routes answer, and how its streams are read."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from llm_server.backends import failures, openai_reply
from llm_server.backends.contract import StreamedError, with_stop_strings
from llm_server.generation import Call, Done, Event, Finish, Text, Usage


class _Defaults(Struct):
    n_ctx: int = 0


class Props(Struct):
    default_generation_settings: _Defaults
    total_slots: int = 0
    model_path: str = ""
    chat_template: str = ""
    bos_token: str | None = None
    eos_token: str | None = None
    chat_template_caps: dict[str, Any] = field(default_factory=dict)
    modalities: dict[str, bool] = field(default_factory=dict)
    build_info: str = ""
    media_marker: str = ""  # random for each run of the server, so a change means a restart
    models_autoload: bool = True  # a router's


class RouteResult(Struct):
    """The results of /tokenize, /detokenize, /apply-template and /slots. Each fills only its own fields."""

    tokens: list[int] = field(default_factory=list)
    content: str = ""
    prompt: str = ""
    n_saved: int = 0
    n_written: int = 0
    n_restored: int = 0


class _Piece(Struct):
    id: int
    piece: str | list[int]


class Pieces(Struct):
    tokens: list[_Piece]


class _Chunk(Struct, gc=False):
    content: str = ""
    stop: bool = False
    completion_probabilities: list[openai_reply.TokenLogprob] | None = None
    stop_type: str = ""
    stopping_word: str = ""
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: openai_reply.Timings | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


def read_chat(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    """The gateway matches stop strings: this route does not name the match, and searches reasoning too."""
    counter = openai_reply.UsageCounter(call)
    events = openai_reply.read_chunks(counter, stream)
    return with_stop_strings(events, call.stop, counter.usage) if call.stop else events


def read_completion(call: Call, stream: Iterator[bytes]) -> Iterator[Event]:
    for payload in stream:
        chunk = _decode(payload)
        if chunk.error:
            raise StreamedError(payload)
        if chunk.completion_probabilities and call.logprobs is not None:
            logprobs = tuple([entry.read(call.logprobs) for entry in chunk.completion_probabilities])
            yield Text(chunk.content, 0, logprobs)
        elif chunk.content:
            yield Text(chunk.content)
        if chunk.stop:
            if not chunk.tokens_evaluated:
                raise failures.empty_prompt()
            yield Finish("stop" if chunk.stop_type in ("eos", "word") else "length", chunk.stopping_word)
            cached = chunk.timings.cache_n if chunk.timings else 0
            yield Done(Usage(chunk.tokens_evaluated, chunk.tokens_predicted, cached))
