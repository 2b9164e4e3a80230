"""Keeps samplers from ending llama-server, which aborts if it draws a token that its grammar bars.

That happens when a sampler leaves no allowed token with a finite score, or prefers the barred ones.
"""

from typing import Any

from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Call

_BESIDE = "beside a constraint or tools"


def has_grammar(call: Call) -> bool:
    return bool(call.constraint or (call.toolset and call.toolset.choice != "none"))


def refusal(call: Call) -> GatewayError | None:
    if not has_grammar(call):
        return None
    sampling = call.sampling
    if sampling.ignore_eos:
        return unsupported("ignore_eos", f"{_BESIDE}, the reply must be able to end")
    if (sampling.dry_multiplier or 0) > 1:
        return unsupported("dry_multiplier", f"{_BESIDE}, the model's engine takes at most 1")
    if (sampling.repetition_penalty or 1) < 0.01:
        return unsupported("repetition_penalty", f"{_BESIDE}, the model's engine takes at least 0.01")
    return None


def nudged(samplers: dict[str, Any]) -> dict[str, Any]:
    """Values that draw the same tokens in practice, and stay clear of the limits of a float."""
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
