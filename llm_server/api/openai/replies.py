"""What OpenAI's replies share, whole and streamed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from msgspec.json import encode

from llm_server.api.failures import openai_shape
from llm_server.errors import GatewayError
from llm_server.generation import Done, Event, Logprob, Text, Usage
from llm_server.usage.ids import reply_id


def heading(prefix: str, kind: str, model: str, request_id: str) -> dict[str, Any]:
    return {
        "id": reply_id(f"{prefix}-", request_id),
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def usage_of(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def logprobs_of(logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    return [logprob_of(each) for each in logprobs]


def logprob_of(each: Logprob) -> dict[str, Any]:
    return _token(each) | {"top_logprobs": [_token(top) for top in each.top]}


class Chunks(ABC):
    """A stream's frames. All of a text chunk but its text is encoded once for each choice."""

    def __init__(self, head: dict[str, Any], include_usage: bool) -> None:
        self._include_usage = include_usage
        self._open = b"data: " + encode(head)[:-1] + b',"choices":['
        self._close = b'],"usage":null}\n\n' if include_usage else b"]}\n\n"
        self._texts: dict[int, tuple[bytes, bytes]] = {}

    def start(self) -> bytes:
        return self._begin(0)

    def event(self, event: Event) -> bytes:
        if isinstance(event, Done):
            usage = b'%b],"usage":%b}\n\n' % (self._open, encode(usage_of(event.usage)))
            return (usage if self._include_usage else b"") + b"data: [DONE]\n\n"
        around = self._texts.get(event.choice)
        if around is None:
            return self._begin(event.choice) + self.event(event)
        if type(event) is Text and not event.logprobs:
            return around[0] + encode(event.text) + around[1]
        return self._frame(self.choice(event))

    def fail(self, error: GatewayError) -> bytes:
        """No [DONE] follows, so that no client takes the reply for a whole one."""
        return b"data: %b\n\n" % encode(openai_shape(error))

    @abstractmethod
    def opening(self, index: int) -> dict[str, Any] | None:
        """The choice object that comes before any event of that choice."""

    @abstractmethod
    def choice(self, event: Event) -> dict[str, Any] | None:
        """The choice object for an event, or None if the route has no place for it."""

    def _begin(self, index: int) -> bytes:
        before, _, after = self._frame(self.choice(Text("", index))).rpartition(b'""')
        self._texts[index] = (before, after)
        return self._frame(self.opening(index))

    def _frame(self, choice: dict[str, Any] | None) -> bytes:
        # The hook writes a LazyArray at once, since an event is never long.
        return self._open + encode(choice, enc_hook=list) + self._close if choice else b""


def _token(each: Logprob) -> dict[str, Any]:
    return {"token": each.token, "logprob": each.logprob, "bytes": each.utf8 or list(each.token.encode())}
