"""Which parts of a call an engine honours, under what names, and the refusal for the rest."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, EngineInfo, Sampling

_OFF: dict[str, tuple[object, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "typical_p": (1,),
    "top_n_sigma": (0, -1),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "ignore_eos": (False,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
}
# A setting that only tunes a sampler changes nothing while that sampler is off.
_TUNES = {
    "repeat_last_n": "repetition_penalty",
    "mirostat_tau": "mirostat",
    "mirostat_eta": "mirostat",
    "dynatemp_exponent": "dynatemp_range",
    "xtc_threshold": "xtc_probability",
    "dry_base": "dry_multiplier",
    "dry_allowed_length": "dry_multiplier",
    "dry_penalty_last_n": "dry_multiplier",
    "dry_sequence_breakers": "dry_multiplier",
}
LACKS = "the model's engine does not support it"


class Abilities(Struct, frozen=True):
    samplers: Mapping[str, str]  # the engine's name for each field of Sampling that it has
    max_logprobs: int = -1
    token_prompts: bool = False

    def sampling(self, sampling: Sampling) -> dict[str, Any]:
        names = self.samplers
        return {names[name]: value for name, value in _given(sampling).items() if name in names}

    def refusal(self, call: Call, info: EngineInfo) -> GatewayError | None:
        given = _given(call.sampling)
        for name in given:
            if name not in self.samplers and _matters(name, given):
                return unsupported(name, LACKS)
        if call.logprobs is not None and call.logprobs > self.max_logprobs:
            most = f"the model's engine gives at most {self.max_logprobs} alternatives"
            return unsupported("logprobs", LACKS if self.max_logprobs < 0 else most)
        if not self.token_prompts and not isinstance(call.prompt, str):
            return unsupported("prompt", "the model's engine takes text, not token ids")
        if call.toolset and not info.has_tools:
            return unsupported("tools", "the model's template has no tools")
        if call.toolset and call.toolset.choice != "none" and call.constraint:
            return unsupported("response_format", "the model's engine cannot combine it with its own tools")
        if call.messages and not info.has_template:
            return unsupported("messages", "the model's engine has no chat template")
        if not info.has_images and any(type(part) is not str for m in call.messages for part in m.parts):
            return unsupported("messages", "the model takes no images")
        return None


def same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _given(sampling: Sampling) -> dict[str, Any]:
    given: dict[str, Any] = msgspec.to_builtins(sampling)
    return given


def _matters(name: str, given: dict[str, Any]) -> bool:
    if name == "seed":
        return bool(given.get("temperature") != 0)
    name = _TUNES.get(name, name)
    return name in given and given[name] not in _OFF.get(name, ())
