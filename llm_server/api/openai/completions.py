"""Raw completions: the caller's own prompt, and the text that follows it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

from msgspec import structs

from llm_server.api.fields.reading import Refused
from llm_server.api.json_pieces import lazy_array
from llm_server.api.openai.options import Alternatives, Options, request_of
from llm_server.api.openai.prompts import Prompts, prompts_of
from llm_server.api.openai.replies import Chunks, heading, usage_of
from llm_server.errors import missing, unsupported
from llm_server.generation import Choice, Echo, Event, Finish, Infill, Logprob, Request, Result, Text


class CompletionBody(Options, kw_only=True):
    prompt: Prompts = ""
    suffix: str = ""
    logprobs: Alternatives | bool = False
    echo: bool = False

    bulk = ("prompt", "suffix")

    refused: ClassVar[Mapping[str, Refused]] = {
        **Options.refused,
        "tools": Refused("use /v1/chat/completions"),
    }


def completion_request(body: CompletionBody) -> Request:
    logprobs = None if body.logprobs is False else int(body.logprobs)
    if not (body.prompt or body.suffix):
        raise missing("prompt")
    prompts = prompts_of(body.prompt, "prompt")
    if body.suffix:
        if body.echo or len(prompts) > 1 or not isinstance(prompts[0], str):
            raise unsupported("suffix", "it needs one prompt, as text, and no 'echo'")
        return request_of(body, prompts=("",), infill=Infill(prompts[0], body.suffix), logprobs=logprobs)
    echo = _engine_echo(body)
    if echo == "only":
        body = structs.replace(body, max_tokens=1)  # what an engine computes in any case
    return request_of(body, prompts=prompts, logprobs=logprobs, echo=echo)


def completion_reply(result: Result, model: str, request_id: str, body: CompletionBody) -> dict[str, Any]:
    echoes = _echoes(body)

    def whole_choice(index: int, choice: Choice) -> dict[str, Any]:
        text = echoes.get(index // body.n, "") + choice.text
        return _choice(index, text, _logprobs(choice.logprobs, 0, body.echo), choice.finish)

    choices = lazy_array(whole_choice, result.choices)
    return heading("cmpl", "text_completion", model, request_id) | {
        "choices": choices,
        "usage": usage_of(result.usage),
    }


class CompletionChunks(Chunks):
    def __init__(self, model: str, request_id: str, body: CompletionBody) -> None:
        super().__init__(heading("cmpl", "text_completion", model, request_id), body.include_usage)
        self._echoes, self._n = _echoes(body), body.n
        self._echo = body.echo
        self._offsets: dict[int, int] = {}

    def opening(self, index: int) -> dict[str, Any] | None:
        return _choice(index, self._echoes[index // self._n]) if self._echoes else None

    def choice(self, event: Event) -> dict[str, Any] | None:
        if isinstance(event, Text):
            if not event.logprobs:
                return _choice(event.choice, event.text)
            opens_prompt = self._echo and event.choice not in self._offsets
            offset = self._offsets.get(event.choice, 0)
            self._offsets[event.choice] = offset + sum([len(each.token) for each in event.logprobs])
            return _choice(event.choice, event.text, _logprobs(event.logprobs, offset, opens_prompt))
        return _choice(event.choice, "", None, event.reason) if isinstance(event, Finish) else None


def _engine_echo(body: CompletionBody) -> Echo:
    """Only an engine has the prompt's logprobs and the text of token ids. Plain text is repeated here."""
    if not body.echo:
        return ""
    if body.max_tokens == 0:
        return "only"
    is_text = all(isinstance(prompt, str) for prompt in prompts_of(body.prompt, "prompt"))
    return "" if is_text and body.logprobs is False else "first"


def _echoes(body: CompletionBody) -> dict[int, str]:
    if not body.echo or _engine_echo(body):
        return {}
    return dict(enumerate(map(str, prompts_of(body.prompt, "prompt"))))


def _choice(index: int, text: str, logprobs: object = None, finish: str | None = None) -> dict[str, Any]:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}


def _logprobs(logprobs: Sequence[Logprob], offset: int, opens_prompt: bool) -> dict[str, Any] | None:
    """`opens_prompt`: the first token is the prompt's first, which follows nothing and so has no logprob."""
    if not logprobs:
        return None

    def alternatives(index: int, each: Logprob) -> dict[str, float] | None:
        found = {top.token: top.logprob for top in each.top}
        # Two tokens may be spelled alike, and then an unlikely one must not pass for the likeliest.
        found.setdefault(each.token, each.logprob)
        return None if opens_prompt and not index else found

    return {
        "tokens": [each.token for each in logprobs],
        "token_logprobs": [
            None if opens_prompt else logprobs[0].logprob,
            *[each.logprob for each in logprobs[1:]],
        ],
        "top_logprobs": lazy_array(alternatives, logprobs),
        "text_offset": list(accumulate([len(each.token) for each in logprobs[:-1]], initial=offset)),
    }
