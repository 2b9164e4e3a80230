"""What a model is for: how each engine tells, and what follows with the operator's `task`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from llm_server.config import ModelConfig, ModelTask
from llm_server.generation import EngineInfo

Tasks = tuple[ModelTask, ...]  # the main one first

# In this order, since vLLM's embedders also rerank, and its chat models that hear also transcribe.
_VLLM_ROUTES: dict[ModelTask, str] = {
    "chat": "/v1/chat/completions",
    "embedding": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
}
_ENCODER_VOCABULARIES = (3, 4)  # llama.cpp's WordPiece and Unigram, as BERT and XLM-RoBERTa have


def tasks_of(model: ModelConfig, infos: Sequence[EngineInfo]) -> Tasks:
    """A model that nobody has said anything of is a chat model."""
    told: Tasks = next((info.tasks for info in infos if info.tasks), ("chat",))
    tasks = told if model.task in (None, told[0]) else (model.task,)
    if tasks[0] == "chat" and "embedding" not in tasks and any(info.embeds for info in infos):
        return (*tasks, "embedding")
    return tasks


def llama_tasks(
    rejects_with: Callable[[str, bytes], bool],
    meta: Mapping[str, Any],
    eos_token: str,
    modalities: Mapping[str, bool],
) -> Tasks:
    """An invalid request tests each route: only one that is switched on complains of the request.

    llama-server does not say whether its model can write, and trying would disturb a slot. So an encoder is
    known by its vocabulary, and an embedder that was made from a chat model is taken for one.
    """
    if rejects_with("/v1/rerank", b"query"):
        return ("rerank",)  # it would embed too, but the vector would be a score and whatever follows it
    hearing: Tasks = ("transcription",) if modalities.get("audio") else ()
    if not rejects_with("/v1/embeddings", b"input"):
        return ("chat", *hearing)
    if meta.get("vocab_type") in _ENCODER_VOCABULARIES or eos_token == "[SEP]":
        return ("embedding",)
    return ("chat", "embedding", *hearing)


def vllm_tasks(get: Callable[[str], tuple[int, bytes]]) -> Tasks:
    """vLLM has only the routes that its model serves. A GET of one is a 405, and of any other a 404."""
    return tuple([task for task, path in _VLLM_ROUTES.items() if get(path)[0] == 405])


def ollama_tasks(capabilities: Collection[str]) -> Tasks:
    return ("embedding",) if "embedding" in capabilities and "completion" not in capabilities else ("chat",)
