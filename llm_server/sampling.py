"""The samplers and their ranges, which hold for a request and for a model's defaults alike."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_BIASES = 1024
MAX_BREAKER_LENGTH = 40
INT32 = 2**31 - 1

Temperature = Annotated[float, Meta(ge=0, le=5)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(gt=0, le=10)]
Amount = Annotated[float, Meta(ge=0, le=100)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=INT32)]
TopK = Annotated[int, Meta(ge=-1, le=INT32)]
Sigmas = Annotated[float, Meta(ge=-1, le=100)]
Mirostat = Annotated[int, Meta(ge=0, le=2)]
# How many recent tokens a penalty covers; -1 is all. Bounded, since an engine may allocate that many.
PenaltyWindow = Annotated[int, Meta(ge=-1, le=2**20)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Biases = Annotated[dict[NonNegativeInt, Bias], Meta(max_length=MAX_BIASES)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Breakers = Annotated[
    tuple[Annotated[str, Meta(max_length=MAX_BREAKER_LENGTH)], ...], Meta(max_length=MAX_STOPS)
]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", ""]
SamplerName = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Sampler settings. None means the engine's default; a value that disables a sampler is passed on."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None  # 0 is off
    min_p: Probability | None = None
    typical_p: Probability | None = None
    top_n_sigma: Sigmas | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    repeat_last_n: PenaltyWindow | None = None
    logit_bias: Biases | None = None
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
    dry_sequence_breakers: Breakers | None = None
    samplers: tuple[SamplerName, ...] | None = None  # those that run, in order


class Defaults(Sampling, frozen=True, forbid_unknown_fields=True):
    """What a model's settings give a request that leaves it out."""

    max_tokens: Annotated[int, Meta(gt=0, le=INT32)] | None = None
    stop: Stop | Annotated[tuple[Stop, ...], Meta(max_length=MAX_STOPS)] = ()
    reasoning_effort: Effort = ""
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        # In a request -1 means "off" and "no seed", so it does here.
        if self.top_k == -1:
            structs.force_setattr(self, "top_k", 0)
        if self.seed == -1:
            structs.force_setattr(self, "seed", None)
