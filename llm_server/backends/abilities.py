"""Which fields of a call an engine supports, its names for them, and what becomes of those that it lacks."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call, EngineInfo, Ignored, Sampling

_OFF_VALUES: dict[str, tuple[object, ...]] = {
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
_PARENT_SAMPLER = {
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
_UNSUPPORTED = "the model's engine does not support it"
_UNCERTAIN = "the model's engine may ignore it without saying so"
TEMPLATE_KWARGS = "chat_template_kwargs"
CONTINUE = "continue_final_message"


class Abilities(Struct, frozen=True):
    samplers: Mapping[str, str]  # the engine's name for each field of Sampling that it has
    max_logprobs: int = -1
    token_prompts: bool = False
    echoes: bool = False  # it can repeat a prompt, with the logprobs of its tokens
    template_kwargs: bool = False
    max_stops: int | None = None  # It is sent no more stop strings. The gateway matches all of them itself.
    # Fields that it is sent in the hope that it takes them. It may refuse them, or silently ignore them.
    tentative: frozenset[str] = frozenset()

    def sampling(self, sampling: Sampling) -> dict[str, Any]:
        given = _given(sampling)
        return {self.samplers[name]: given[name] for name in self._sent_samplers(given)}

    def preferences(self, call: Call) -> dict[str, str]:
        """The fields that the engine is sent and that the call can do without, with its name for each."""
        sent = {name: self.samplers[name] for name in self._sent_samplers(_given(call.sampling))}
        others = {
            "reasoning_effort": call.reasoning_effort,
            TEMPLATE_KWARGS: call.template_kwargs and self.template_kwargs,
            CONTINUE: call.continues and CONTINUE in self.tentative,
        }
        return sent | same_names(*[name for name, given in others.items() if given and call.messages])

    def lacking(self, call: Call, refused: Collection[str], strict: bool) -> list[Ignored]:
        """The call's preferences that the engine does not take. If `strict`, also those that it may not."""
        given, lacking = _given(call.sampling), []
        for name in given:
            if (name not in self.samplers or (strict and name in self.tentative)) and _affects_output(
                name, given
            ):
                lacking.append(Ignored(name, _UNCERTAIN if name in self.samplers else _UNSUPPORTED))
        if call.template_kwargs:
            why = _UNCERTAIN if strict and TEMPLATE_KWARGS in self.tentative else ""
            if not (self.template_kwargs and call.messages):
                why = "the model's prompt is not written by a template that takes variables"
            # enable_thinking has also become the reasoning effort, which every engine is told in its own way.
            names = [name for name in call.template_kwargs if why and name != "enable_thinking"]
            lacking += [Ignored(f"{TEMPLATE_KWARGS}.{name}", why) for name in names]
        if refused:
            lacking += [Ignored(name, _UNSUPPORTED) for name in self.preferences(call) if name in refused]
        return lacking

    def _sent_samplers(self, given: dict[str, Any]) -> list[str]:
        """Servers differ on which value turns a tentative sampler off, so such a value is not sent."""
        return [
            name
            for name in given
            if name in self.samplers and (name not in self.tentative or _affects_output(name, given))
        ]

    def refusal(self, call: Call, info: EngineInfo) -> GatewayError | None:
        if call.logprobs is not None and call.logprobs > self.max_logprobs:
            most = f"the model's engine gives at most {self.max_logprobs} alternatives"
            return unsupported("logprobs", _UNSUPPORTED if self.max_logprobs < 0 else most)
        if call.echo and not self.echoes:
            return unsupported(
                "echo", "the model's engine does not give the prompt's tokens or their logprobs"
            )
        if call.echo and (call.constraint or call.stop[: self.max_stops] != call.stop):
            return unsupported("echo", f"it takes no constraint and at most {self.max_stops} stop strings")
        if call.infill and not info.infills:
            return unsupported("suffix", "the model has no fill-in-the-middle tokens")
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


def without(call: Call, params: Collection[str]) -> Call:
    """The call without these preferences, named as `Abilities.lacking` names them."""
    samplers: dict[str, Any] = {name: None for name in params if name in Sampling.__struct_fields__}
    kwargs = {} if TEMPLATE_KWARGS in params else call.template_kwargs or {}
    gone = set(params)
    return structs.replace(
        call,
        sampling=structs.replace(call.sampling, **samplers),
        template_kwargs={
            name: each for name, each in kwargs.items() if f"{TEMPLATE_KWARGS}.{name}" not in gone
        }
        or None,
        reasoning_effort="" if "reasoning_effort" in params else call.reasoning_effort,
        continues=call.continues and CONTINUE not in params,
    )


def same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _given(sampling: Sampling) -> dict[str, Any]:
    given: dict[str, Any] = msgspec.to_builtins(sampling)
    return given


def _affects_output(name: str, given: dict[str, Any]) -> bool:
    if name == "seed":
        return bool(given.get("temperature") != 0)
    name = _PARENT_SAMPLER.get(name, name)
    return name in given and given[name] not in _OFF_VALUES.get(name, ())
