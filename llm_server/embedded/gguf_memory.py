"""How much memory llama-server takes for a GGUF file: its weights, its KV cache and its compute buffers."""

import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from llm_server.config import MIB
from llm_server.embedded.cache_folder import cache_path
from llm_server.embedded.gguf_size import read_numbers
from llm_server.embedded.processes import Supervisor
from llm_server.embedded.sources import ModelFiles
from llm_server.errors import SetupError

# The options of llama-server that bear on memory, each with its names. llama-fit-params refuses others.
_NAMES = [
    *(("-c", "--ctx-size"), ("-np", "--parallel"), ("-b", "--batch-size"), ("-ub", "--ubatch-size")),
    *(("-ctk", "--cache-type-k"), ("-ctv", "--cache-type-v"), ("-fa", "--flash-attn")),
    *(("-ngl", "--gpu-layers", "--n-gpu-layers"), ("-ncmoe", "--n-cpu-moe"), ("-ot", "--override-tensor")),
]
_OPTIONS = {name: names[0] for names in _NAMES for name in names}
_SWITCHES = ("--swa-full", "-cmoe", "--cpu-moe", "-nkvo", "--no-kv-offload")
_ROW = re.compile(r"(?m)^(\S+) (\d+) (\d+) (\d+) *$")
_CACHE_BYTES = {"f32": 4, "q8_0": 1.07, "q5_1": 0.75, "q5_0": 0.69, "q4_1": 0.63, "q4_0": 0.57}  # else 2


class Need(NamedTuple):
    mib: int
    on_gpu: bool | None = None  # None if that is not known


def memory_need(
    program: Path, files: ModelFiles, options: Sequence[str], env: Mapping[str, str], supervisor: Supervisor
) -> Need:
    """Asks llama-fit-params, which knows every architecture. Without it, goes by the file's header."""
    sizes = {_OPTIONS[name]: value for name, value in pairwise(options) if name in _OPTIONS}
    projector = dict(pairwise(options)).get("--mmproj", "")
    extra = math.ceil(os.path.getsize(projector) / MIB) if os.path.isfile(projector) else 0
    words = [word for pair in sizes.items() for word in pair] + [w for w in options if w in _SWITCHES]
    rows = _ROW.findall(_fit_params(program, files.weights[0], words, env, supervisor))
    by_device = {name: sum(map(int, parts)) for name, *parts in rows}
    host = by_device.pop("Host", 0)
    if (gpu := sum(by_device.values())) and sizes.get("-ngl") != "0":
        return Need(gpu + extra, True)
    return Need(host + extra, False) if host else Need(from_header(files.weights, sizes) + extra)


def from_header(weights: Sequence[str], sizes: Mapping[str, str]) -> int:
    """In MiB. It is too high for a model with sliding windows or a compressed cache."""
    numbers = {}
    with suppress(SetupError):  # llama-server is the judge of a header that cannot be read here
        numbers = read_numbers(weights[0])

    def size(option: str, default: int) -> int:
        return int(value) if (value := sizes.get(option, "")).isdecimal() else default

    width, heads = numbers.get("embedding_length", 0), numbers.get("attention.head_count") or 1
    per_head = sum(
        numbers.get(f"attention.{part}_length", width // heads) * _CACHE_BYTES.get(sizes.get(option, ""), 2)
        for part, option in (("key", "-ctk"), ("value", "-ctv"))
    )
    per_token = numbers.get("block_count", 0) * numbers.get("attention.head_count_kv", heads) * per_head
    cache = per_token * (size("-c", 0) or numbers.get("context_length", 0))
    compute = 2 * 4 * size("-ub", 512) * (numbers.get("ggml.tokens", 0) + width)  # two sets of logits
    return math.ceil((sum(map(os.path.getsize, weights)) + cache + compute) / MIB)


def _fit_params(
    program: Path, weights: str, words: Sequence[str], env: Mapping[str, str], supervisor: Supervisor
) -> str:
    """Its output, which is kept, since it takes about a second for each model."""
    fitter = program.resolve().with_name("llama-fit-params")
    if not fitter.exists():
        return ""
    command = [str(fitter), "-m", weights, *words, "--fit-print", "on"]
    facts = (
        command,
        dict(env),
        [(each.st_size, each.st_mtime_ns) for each in (fitter.stat(), os.stat(weights))],
    )
    kept = cache_path("memory", hashlib.sha256(repr(facts).encode()).hexdigest()[:16])
    if kept.exists():
        return kept.read_text()
    done = supervisor.run(command, os.environ | dict(env), quiet=True)
    output = "" if done.returncode else done.stdout.decode(errors="replace")
    if output:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(output)
    return output
