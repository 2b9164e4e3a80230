"""Measures one request's calls against the context, as exactly as its engines allow."""

from collections.abc import Callable

from msgspec import Struct

from llm_server.errors import CONTEXT_EXCEEDED, EngineError, GatewayError, invalid
from llm_server.generation import Call
from llm_server.prompt.counting import IMAGE_TOKENS, Tokenizer, bounds, contents
from llm_server.prompt.target import Target

MARGIN = 1.15  # on an estimate that no engine confirms
OVERFLOW_MARGIN = 1.5  # on every count, for each time that the engine has said the prompt is too long
OVERSIZE_FACTOR = 4  # a text of roughly this many contexts is refused without counting its tokens


class Size(Struct, frozen=True):
    tokens: int  # the best available count
    most: int  # with safety margins: trimming makes this fit
    least: int  # the request is refused if even this does not fit
    exact: bool = False


class Meter:
    def __init__(
        self, target: Target, count: Callable[[Call], int] | None, tokenizer: Tokenizer, overflow_retries: int
    ) -> None:
        self._target = target
        self._count = count
        self._tokenizer = tokenizer
        self._overflow_margin = OVERFLOW_MARGIN**overflow_retries

    def byte_bounds(self, call: Call) -> Size:
        """Bounds from the byte length alone, with no tokenizer."""
        rough, most = bounds(call, self._target.template_tokens)
        exact = isinstance(call.prompt, tuple)
        return Size(rough, int(most * self._overflow_margin), most if exact else 0, exact)

    def estimate(self, call: Call) -> Size:
        tokens = self._tokenizer.estimate_call(call)
        if call.messages:
            tokens += self._target.template_tokens
        return self._size(tokens - _image_tokens(call), call, exact=False)

    def measure(self, call: Call) -> Size:
        if self._count is not None:
            try:
                return self._size(self._count(call), call, exact=True)
            except EngineError as error:  # another backend may yet serve the request
                error.without_frames()
                self._count = None
        return self.estimate(call)

    def _size(self, text_tokens: int, call: Call, *, exact: bool) -> Size:
        images = _image_tokens(call)
        most = int((text_tokens * (1 if exact else MARGIN) + images) * self._overflow_margin)
        # Try any prompt that may fit. After an engine has refused it, add the margins of that failed attempt.
        least = int(most / OVERFLOW_MARGIN) if self._overflow_margin > 1 else text_tokens
        return Size(text_tokens + images, most, least, exact and not images)


def _image_tokens(call: Call) -> int:
    return contents(call)[2] * IMAGE_TOKENS


def too_long(what: str, size: Size, context: int, param: str, advice: str = "") -> GatewayError:
    if size.tokens >= context:
        amount = f"{size.tokens} tokens" if size.exact else f"about {size.tokens} tokens"
    else:
        amount = f"more than that by the engine's count (and about {size.tokens} tokens by ours)"
    message = f"This model's maximum context length is {context} tokens, but {what} {amount}. {advice}"
    return invalid(message.rstrip(), param, CONTEXT_EXCEEDED)
