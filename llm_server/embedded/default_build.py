"""conda-forge's llama-server for x86-64 CPUs, which uses no AVX: how to make the best of it."""

import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from llm_server.config import Config
from llm_server.embedded import programs
from llm_server.embedded.machine import has_nvidia_driver, instruction_sets

# Without AVX, converting an f16 KV cache takes most of the time of each token in a long context. Flash
# attention converts to f16 whatever the cache holds, so it is turned off too.
_F32_CACHE = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
_CACHE_OPTIONS = {"-fa", "--flash-attn", "-ctk", "--cache-type-k", "-ctv", "--cache-type-v"}
_CACHE_VARIABLES = {"LLAMA_ARG_FLASH_ATTN", "LLAMA_ARG_CACHE_TYPE_K", "LLAMA_ARG_CACHE_TYPE_V"}
_SPARE_SHARE = 1 / 8  # of a model's room, the most that its f32 cache may add


def lacks_avx(program: Path) -> bool:
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or program != programs.installed(
        program.name
    ):
        return False
    return any(program.parents[1].glob("conda-meta/llama.cpp-*-cpu*.json"))


def build_advice(config: Config) -> str:
    """A line for `serve` to print, if `engine build` would make its models faster."""
    program = programs.find_program("llama-server")
    if not (program and any(model.source for model in config.models.values()) and lacks_avx(program)):
        return ""
    if "avx2" not in instruction_sets() or has_nvidia_driver():
        return ""
    return "The engine does not use this CPU's AVX2. `llm-server engine build` makes a faster one."


def tuned_options(
    program: Path, options: list[str], room: float, need: Callable[[Sequence[str]], float]
) -> list[str]:
    """A chat model's `options`, with an f32 cache if that is faster and there is memory to spare.

    `need` gives the memory that a set of options takes, in the unit of `room`.
    """
    named = {option.replace("_", "-") for option in options}  # llama-server takes either spelling
    if named & _CACHE_OPTIONS or os.environ.keys() & _CACHE_VARIABLES or not lacks_avx(program):
        return options
    tuned = [*options, *_F32_CACHE]
    usual, larger = need(options), need(tuned)
    return tuned if larger - usual <= room * _SPARE_SHARE and larger <= room * (1 - _SPARE_SHARE) else options
