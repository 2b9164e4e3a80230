"""Samplers, stop strings and token limits, in every engine's spelling."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, cast

import msgspec
from msgspec import Meta

from llm_server.api.body import validation_error
from llm_server.api.fields.reading import Fields, Preference, Refused
from llm_server.errors import invalid
from llm_server.sampling import (
    INT32,
    MAX_BIASES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    Amount,
    Bias,
    Biases,
    Breakers,
    Factor,
    Mirostat,
    NonNegativeInt,
    Penalty,
    PenaltyWindow,
    Probability,
    SamplerName,
    Sampling,
    Seed,
    Sigmas,
    Temperature,
    TopK,
)

_ALIASES = {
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
    "sampler_seed": "seed",
    "nsigma": "top_n_sigma",
}
# llama.cpp takes the order of its samplers as a list of names, or as a string with a letter for each.
_ORDER_NAMES = {
    spelling: cast(SamplerName, spellings[0])
    for spellings in map(
        str.split,
        (
            "penalties e",
            "dry d",
            "top_n_sigma top-n-sigma s",
            "top_k top-k k",
            "typ_p typ-p typ typical_p typical-p typical y",
            "top_p top-p nucleus p",
            "min_p min-p m",
            "xtc x",
            "temperature temp t",
        ),
    )
    for spelling in spellings
}
_NO_SAMPLER = "this server has no such sampler"
_NO_BEAMS = "this server has no beam search"
_NO_ADAPTERS = "adapters are for the operator to set, as models of their own"
# The samplers that no engine here has.
_OFF_AT_0 = (
    *("top_a", "smoothing_factor", "no_repeat_ngram_size", "logits_processors"),
    *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "skew", "min_keep", "negative_prompt"),
)
_OFF_AT_1 = ("tfs", "tfs_z", "guidance_scale", "encoder_repetition_penalty")


class SamplerFields(Fields, kw_only=True):
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    top_n_sigma: Sigmas | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    repeat_last_n: PenaltyWindow | None = None
    logit_bias: (
        Biases
        | Annotated[
            list[tuple[NonNegativeInt, Bias | bool]], Meta(max_length=MAX_BIASES)
        ]  # llama.cpp's pairs
        | None
    ) = None
    ignore_eos: bool | None = None
    min_tokens: NonNegativeInt | None = None
    mirostat: Mirostat | None = None
    mirostat_tau: Amount | None = None
    mirostat_eta: Amount | None = None
    dynatemp_range: Amount | None = None
    dynatemp_exponent: Amount | None = None
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None
    dry_multiplier: Amount | None = None
    dry_base: Amount | None = None
    dry_allowed_length: NonNegativeInt | None = None
    dry_penalty_last_n: PenaltyWindow | None = None
    dry_sequence_breakers: Breakers | Annotated[str, Meta(max_length=20_000)] | None = None
    samplers: Annotated[tuple[str, ...], Meta(max_length=64)] | Annotated[str, Meta(max_length=64)] | None = (
        None
    )
    do_sample: bool | None = None

    repeat_penalty: Factor | None = None
    rep_pen: Factor | None = None
    repetition_penalty_range: PenaltyWindow | None = None
    rep_pen_range: PenaltyWindow | None = None
    typ_p: Probability | None = None
    typical: Probability | None = None
    mirostat_mode: Mirostat | None = None
    min_new_tokens: NonNegativeInt | None = None
    ban_eos_token: bool | None = None
    random_seed: Seed | None = None
    sampler_seed: Seed | None = None
    nsigma: Sigmas | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        "use_beam_search": Preference(_NO_BEAMS),
        "num_beams": Preference(_NO_BEAMS, (0, 1)),
        "length_penalty": Preference(_NO_BEAMS, (1,)),
        **dict.fromkeys(_OFF_AT_0, Preference(_NO_SAMPLER)),
        **dict.fromkeys(_OFF_AT_1, Preference(_NO_SAMPLER, (1,))),
        **dict.fromkeys(("bad_words", "banned_strings", "custom_token_bans"), Preference("use logit_bias")),
        **dict.fromkeys(("sampler_order", "sampler_priority"), Preference("give the order in 'samplers'")),
        "skip_special_tokens": Preference("special tokens are never part of the reply", (True,)),
        "lora": Preference(_NO_ADAPTERS),
        "lora_path": Preference(_NO_ADAPTERS),
        "allowed_token_ids": Refused("use a constraint, such as a list of choices"),
        "stop_token_ids": Refused("give stop strings as text"),
        "include_stop_str_in_output": Refused("a stop string is never part of the reply"),
    }


def sampling_of(fields: SamplerFields) -> Sampling:
    """Where a sampler is given under its usual name and an alias, the usual name wins."""
    given = {
        name: value for name in Sampling.__struct_fields__ if (value := getattr(fields, name)) is not None
    }
    for alias, name in _ALIASES.items():
        if (value := getattr(fields, alias)) is not None:
            given.setdefault(name, value)
    if given.get("seed") == -1:
        del given["seed"]
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if isinstance(fields.logit_bias, list):
        given["logit_bias"] = {
            token: -100.0 if bias is False else float(bias) for token, bias in fields.logit_bias
        }
    if isinstance(fields.dry_sequence_breakers, str):
        given["dry_sequence_breakers"] = _breakers_in(fields.dry_sequence_breakers)
    if fields.samplers:  # a sampler that has no name here has no settings either, so it is off
        order = [_ORDER_NAMES[each] for each in fields.samplers if each in _ORDER_NAMES]
        given["samplers"] = tuple(dict.fromkeys(order))
    if fields.do_sample is False:
        given["temperature"] = 0.0
    return Sampling(**given)


def _breakers_in(text: str) -> tuple[str, ...]:
    """SillyTavern sends them as its user typed them: a JSON array, or a list with commas."""
    try:
        items = msgspec.json.decode(text, type=list[str])
    except ValueError:
        items = text.split(",")
    try:
        return msgspec.convert([each for each in items if each], Breakers)
    except msgspec.ValidationError as error:
        raise validation_error(error, "dry_sequence_breakers") from None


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
            return min(limit, INT32)
    return None
