"""Fill in the middle: the text on either side of a gap, as a prompt for a model that was trained on gaps."""

import functools

from msgspec import structs

from llm_server.errors import unsupported
from llm_server.generation import Escapes, Infill, Request
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.escaping import Escaper
from llm_server.prompt.meter import MARGIN, OVERSIZE_FACTOR, Size, too_long
from llm_server.prompt.target import Target

# Each family's tokens: those before the prefix, the suffix and the middle.
FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("[PREFIX]", "[SUFFIX]", ""),  # Codestral: the suffix comes first, so the middle just follows the prefix
)
FIM_TOKENS = frozenset(token for family in FAMILIES for token in family if token)
_FILE_TOKENS = 16  # allowed for what separates two files


def with_infill_written(
    request: Request, infill: Infill, target: Target, tokenizer: Tokenizer, reply_tokens: int
) -> tuple[Request, Escapes | None]:
    """The request, its texts escaped: kept apart if the engines place the tokens, else in a raw prompt."""
    if not can_infill(target):
        raise unsupported("suffix", "the model has no fill-in-the-middle tokens")
    middle = str(request.prompts[0])
    tokens = sum(map(tokenizer.count, (infill.prefix, middle, infill.suffix)))
    if tokens > OVERSIZE_FACTOR * target.context:
        raise too_long("the prefix and suffix take", Size(tokens, tokens, tokens), target.context, "prompt")
    files = _newest_files(infill, tokenizer, int((target.context - reply_tokens) / MARGIN) - tokens)
    escaper = _escaper(target.control_tokens)
    if not target.infills and (family := _family(target)):
        # Joined before escaping, so that no token can be put together from two texts.
        context = "".join([f"{name}\n{text}\n\n" for name, text in files])
        prefix, suffix = escaper.text(context + infill.prefix + middle), escaper.text(infill.suffix)
        opening, closing = family[0] + prefix, family[1] + suffix
        prompt = opening + closing + family[2] if family[2] else closing + opening
        return structs.replace(request, prompts=(prompt,), infill=None), escaper.found_in([prefix, suffix])
    middle = escaper.text(middle)
    escaped = Infill(
        escaper.text(infill.prefix),
        escaper.text(infill.suffix),
        tuple([(escaper.text(name), escaper.text(text)) for name, text in files]),
    )
    return structs.replace(request, prompts=(middle,), infill=escaped), escaper.found_in(
        [*escaped.texts, middle]
    )


def _newest_files(infill: Infill, tokenizer: Tokenizer, room: int) -> tuple[tuple[str, str], ...]:
    """Editors send more than may fit, with the most relevant file last."""
    for kept, (name, text) in enumerate(reversed(infill.files)):
        room -= tokenizer.count(name) + tokenizer.count(text) + _FILE_TOKENS
        if room < 0:
            return infill.files[len(infill.files) - kept :]
    return infill.files


def can_infill(target: Target) -> bool:
    return target.infills or _family(target) is not None


def _family(target: Target) -> tuple[str, str, str] | None:
    return next((each for each in FAMILIES if target.control_tokens.issuperset(filter(None, each))), None)


@functools.lru_cache(maxsize=64)
def _escaper(control_tokens: frozenset[str]) -> Escaper:
    """Some GGUFs mark these tokens as user-defined, and then they are not among the known control tokens."""
    return Escaper(control_tokens | FIM_TOKENS)
