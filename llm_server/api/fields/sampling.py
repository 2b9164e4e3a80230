"""Samplers, stop strings and token limits, in every engine's spelling."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta

from llm_server.api.fields.reading import Fields, Refused
from llm_server.errors import invalid
from llm_server.generation import Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_BIASES = 1024
_INT32 = 2**31 - 1

Temperature = Annotated[float, Meta(ge=0, le=5)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(gt=0, le=10)]
Amount = Annotated[float, Meta(ge=0, le=100)]
Whole = Annotated[int, Meta(ge=0, le=_INT32)]
# Tokens looked back at, and -1 is all. An engine may set memory aside for as many as are asked for.
Span = Annotated[int, Meta(ge=-1, le=2**20)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

_SPELLINGS = {
    "repeat_penalty": "repetition_penalty",
    "rep_pen": "repetition_penalty",
    "repetition_penalty_range": "repeat_last_n",
    "rep_pen_range": "repeat_last_n",
    "typ_p": "typical_p",
    "typical": "typical_p",
    "mirostat_mode": "mirostat",
    "min_new_tokens": "min_tokens",
    "ban_eos_token": "ignore_eos",
    "random_seed": "seed",
}
_NO_SAMPLER = "this server has no such sampler"
_NO_BEAMS = "this server has no beam search"


class SamplerFields(Fields, kw_only=True):
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_INT32)] | None = None
    min_p: Share | None = None
    typical_p: Share | None = None
    top_n_sigma: Annotated[float, Meta(ge=-1, le=100)] | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    repeat_last_n: Span | None = None
    logit_bias: (
        Annotated[dict[Whole, Bias], Meta(max_length=MAX_BIASES)]
        | Annotated[list[tuple[Whole, Bias | bool]], Meta(max_length=MAX_BIASES)]  # llama.cpp's pairs
        | None
    ) = None
    ignore_eos: bool | None = None
    min_tokens: Whole | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: Amount | None = None
    mirostat_eta: Amount | None = None
    dynatemp_range: Amount | None = None
    dynatemp_exponent: Amount | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    dry_multiplier: Amount | None = None
    dry_base: Amount | None = None
    dry_allowed_length: Whole | None = None
    dry_penalty_last_n: Span | None = None
    dry_sequence_breakers: (
        Annotated[tuple[Annotated[str, Meta(max_length=40)], ...], Meta(max_length=MAX_STOPS)] | None
    ) = None
    do_sample: bool | None = None

    repeat_penalty: Factor | None = None
    rep_pen: Factor | None = None
    repetition_penalty_range: Span | None = None
    rep_pen_range: Span | None = None
    typ_p: Share | None = None
    typical: Share | None = None
    mirostat_mode: Annotated[int, Meta(ge=0, le=2)] | None = None
    min_new_tokens: Whole | None = None
    ban_eos_token: bool | None = None
    random_seed: Seed | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        "use_beam_search": Refused(_NO_BEAMS),
        "num_beams": Refused(_NO_BEAMS, (0, 1)),
        "length_penalty": Refused(_NO_BEAMS, (1,)),
        "top_a": Refused(_NO_SAMPLER),
        "tfs": Refused(_NO_SAMPLER, (1,)),
        "tfs_z": Refused(_NO_SAMPLER, (1,)),
        "smoothing_factor": Refused(_NO_SAMPLER),
        "no_repeat_ngram_size": Refused(_NO_SAMPLER),
        "guidance_scale": Refused(_NO_SAMPLER, (1,)),
        "logits_processors": Refused(_NO_SAMPLER),
        "samplers": Refused("the order of the samplers is the engine's"),
        "bad_words": Refused("use logit_bias"),
        "allowed_token_ids": Refused("use a constraint, such as a list of choices"),
        "stop_token_ids": Refused("give stop strings as text"),
        "include_stop_str_in_output": Refused("a stop string is never part of the reply"),
        "lora": Refused("adapters are for the operator to set, as models of their own"),
        "lora_path": Refused("adapters are for the operator to set, as models of their own"),
    }


def sampling_of(fields: SamplerFields) -> Sampling:
    """Where a sampler is given in two spellings, the usual one counts."""
    given = {
        name: value for name in Sampling.__struct_fields__ if (value := getattr(fields, name)) is not None
    }
    for spelling, name in _SPELLINGS.items():
        if (value := getattr(fields, spelling)) is not None:
            given.setdefault(name, value)
    if given.get("seed") == -1:
        del given["seed"]
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if isinstance(fields.logit_bias, list):
        given["logit_bias"] = {
            token: -100.0 if bias is False else float(bias) for token, bias in fields.logit_bias
        }
    if fields.do_sample is False:
        given["temperature"] = 0.0
    return Sampling(**given)


def stops_of(stop: str | Sequence[str | None] | None, param: str) -> tuple[str, ...]:
    texts = [stop] if isinstance(stop, str) else stop or ()
    if len(texts) > MAX_STOPS or any(len(text or "") > MAX_STOP_LENGTH for text in texts):
        limit = f"at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters each"
        raise invalid(f"'{param}' may have {limit}.", param)
    return tuple(dict.fromkeys(filter(None, texts)))


def token_limit(**spellings: int | None) -> int | None:
    """The first of these fields that sets a limit. -1 sets none."""
    for param, limit in spellings.items():
        if limit is not None and limit != -1:
            if limit < 1:
                raise invalid(f"'{param}' must be at least 1, or -1 for no limit.", param)
            return min(limit, _INT32)
    return None
