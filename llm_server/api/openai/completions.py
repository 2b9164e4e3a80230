"""Raw completions: the caller's own prompt, and the text that follows it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

from llm_server.api.fields.reading import Refused
from llm_server.api.openai.options import Alternatives, Options, request_of
from llm_server.api.openai.prompts import Prompts, prompts_of
from llm_server.api.openai.replies import Chunks, heading, usage_of
from llm_server.errors import unsupported
from llm_server.generation import Event, Finish, Logprob, Request, Result, Text


class CompletionBody(Options, kw_only=True):
    prompt: Prompts
    logprobs: Alternatives | bool = False
    echo: bool = False

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "suffix": Refused("write the model's own fill-in-the-middle tokens in the prompt"),
        "tools": Refused("use /v1/chat/completions"),
    }


def completion_request(body: CompletionBody) -> Request:
    prompts = prompts_of(body.prompt, "prompt")
    logprobs = None if body.logprobs is False else int(body.logprobs)
    if body.echo and logprobs is not None:
        raise unsupported("echo", "the prompt's tokens have no logprobs here")
    if body.echo and not all(isinstance(prompt, str) for prompt in prompts):
        raise unsupported("echo", "a prompt of token ids has no text to repeat")
    return request_of(body, prompts=prompts, logprobs=logprobs)


def completion_reply(result: Result, model: str, body: CompletionBody) -> dict[str, Any]:
    echoes = _echoes(body)
    choices = [
        _choice(
            index, echoes.get(index // body.n, "") + choice.text, _logprobs(choice.logprobs, 0), choice.finish
        )
        for index, choice in enumerate(result.choices)
    ]
    return heading("cmpl", "text_completion", model) | {"choices": choices, "usage": usage_of(result.usage)}


class CompletionChunks(Chunks):
    def __init__(self, model: str, body: CompletionBody) -> None:
        super().__init__(heading("cmpl", "text_completion", model), body.include_usage)
        self._echoes, self._n = _echoes(body), body.n
        self._offsets: dict[int, int] = {}

    def opening(self, index: int) -> dict[str, Any] | None:
        return _choice(index, self._echoes[index // self._n]) if self._echoes else None

    def choice(self, event: Event) -> dict[str, Any] | None:
        if isinstance(event, Text):
            offset = self._offsets.get(event.choice, 0)
            self._offsets[event.choice] = offset + sum([len(each.token) for each in event.logprobs])
            return _choice(event.choice, event.text, _logprobs(event.logprobs, offset))
        return _choice(event.choice, "", None, event.reason) if isinstance(event, Finish) else None


def _echoes(body: CompletionBody) -> dict[int, str]:
    return dict(enumerate(map(str, prompts_of(body.prompt, "prompt")))) if body.echo else {}


def _choice(index: int, text: str, logprobs: object = None, finish: str | None = None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


def _logprobs(logprobs: Sequence[Logprob], offset: int) -> dict[str, Any] | None:
    if not logprobs:
        return None
    return {
        "tokens": [each.token for each in logprobs],
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": [{top.token: top.logprob for top in (*each.top, each)} for each in logprobs],
        "text_offset": list(accumulate([len(each.token) for each in logprobs[:-1]], initial=offset)),
    }
