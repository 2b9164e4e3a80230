"""Sampler values that llama-server refuses or crashes on.

It aborts if it samples a token that its grammar bars. That happens when a sampler leaves no allowed token
with a finite score, or prefers the barred ones.
"""

from typing import Any

from llm_server.generation import Call, Ignored

_BESIDE = "beside a constraint or tools"


def has_grammar(call: Call) -> bool:
    return bool(call.constraint or (call.toolset and call.toolset.choice != "none"))


def lacking(call: Call) -> list[Ignored]:
    sampling, found = call.sampling, []
    if sampling.samplers is not None:
        if has_grammar(call):
            found.append(Ignored("samplers", f"{_BESIDE}, their order is the engine's"))
        elif "temperature" not in sampling.samplers and sampling.temperature == 0:
            # The reply would be random, and yet be cached as a greedy one.
            found.append(Ignored("samplers", "it lacks 'temperature', which is 0"))
    if not has_grammar(call):
        return found
    if sampling.ignore_eos:
        found.append(Ignored("ignore_eos", f"{_BESIDE}, the reply must be able to end"))
    if (sampling.dry_multiplier or 0) > 1:
        found.append(Ignored("dry_multiplier", f"{_BESIDE}, the model's engine takes at most 1"))
    if (sampling.repetition_penalty or 1) < 0.01:
        found.append(Ignored("repetition_penalty", f"{_BESIDE}, the model's engine takes at least 0.01"))
    return found


def with_whole_windows(samplers: dict[str, Any], context: int) -> dict[str, Any]:
    """A penalty window of -1 means the whole context, which newer builds take only as its size."""
    for name in ("repeat_last_n", "dry_penalty_last_n"):
        if samplers.get(name) == -1:
            samplers[name] = context
    return samplers


def clamped(samplers: dict[str, Any]) -> dict[str, Any]:
    """Move extreme values just clear of float overflow and underflow. In practice the output is the same."""
    safe = dict(samplers)
    if safe.get("dry_multiplier", 0) > 0.999:
        safe["dry_multiplier"] = 0.999
    if safe.get("temperature", 1) < 1e-6:
        safe["temperature"] = 0
    # Any min_p takes the barred tokens out before XTC and a dynamic temperature can pick one.
    for name in ("min_p", "xtc_threshold"):
        if safe.get(name, 1) < 1e-12:
            safe[name] = 1e-12
    return safe
