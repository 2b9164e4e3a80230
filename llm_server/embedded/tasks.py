"""What a GGUF file is for, and the llama-server options that follow from that."""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

from llm_server.config import MIB, ModelConfig, ModelTask

_MAX_BATCH = 8192  # tokens; the engine reserves memory for each
# gguf's own reader takes seconds over a large vocabulary, so these few entries are searched for instead.
_KEYS_BYTES = 2**16  # the architecture's keys stand before the vocabulary
_HEADER_BYTES = 32 * MIB  # and the tensors' names after it
_POOLING = re.compile(rb"\.pooling_type\x04\0\0\0(.)\0\0\0", re.DOTALL)  # a uint32
_NOT_CAUSAL = b".attention.causal\x07\0\0\0\0"  # a bool that is false
_SCORE_TENSORS = [struct.pack("<Q", len(name)) + name for name in (b"cls.weight", b"cls.output.weight")]
_NO_POOLING, _RANK_POOLING = 0, 4


class _Header(NamedTuple):
    task: ModelTask
    pools: bool = False  # it says how its tokens' vectors become one


def task_of(model: ModelConfig, weights: str) -> ModelTask:
    return model.task or _read_header(weights).task


def task_options(model: ModelConfig, weights: str, context: int) -> list[str]:
    header = _read_header(weights)
    task = model.task or header.task
    # An input is pooled whole only within one batch. A chat model keeps the engine's small one,
    # since a large one takes memory from its layers and makes its streams pause for longer.
    batch = str(min(context, _MAX_BATCH))
    if task == "rerank":
        return ["--reranking", "-b", batch, "-ub", batch]
    if task == "embedding":
        # With no `task` set it is mean, so that vectors match those that were indexed with version 0.1.0.
        pooling = [] if model.task and header.pools else ["--pooling", "mean"]
        return ["--embeddings", *pooling, "-b", batch, "-ub", batch]
    return ["--embeddings", "--pooling", "mean"] if model.embeddings else []


def _read_header(weights: str) -> _Header:
    with suppress(OSError), open(weights, "rb") as file:  # the engine will say what is wrong with the file
        keys = file.read(_KEYS_BYTES)
        pooling = found[1][0] if (found := _POOLING.search(keys)) else _NO_POOLING
        if pooling != _NO_POOLING:
            return _Header("rerank") if pooling == _RANK_POOLING else _Header("embedding", pools=True)
        if _NOT_CAUSAL in keys:
            header = keys + file.read(_HEADER_BYTES)
            return _Header("rerank" if any(name in header for name in _SCORE_TENSORS) else "embedding")
    return _Header("chat")
