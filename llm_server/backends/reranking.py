"""Jina's rerank route, as llama-server, vLLM, Infinity and hosted APIs have it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from llm_server.backends import failures
from llm_server.generation import Usage
from llm_server.prompt.counting import byte_length


def body(model: str, query: str, documents: Sequence[str]) -> dict[str, Any]:
    return {"model": model, "query": query, "documents": documents, "top_n": len(documents)}


class _Result(Struct):
    index: int
    relevance_score: float


class _Usage(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class Ranking(Struct):
    results: list[_Result]
    usage: _Usage | None = None

    def read(self, query: str, documents: Sequence[str]) -> tuple[tuple[float, ...], Usage]:
        results = sorted(self.results, key=lambda result: result.index)
        if [result.index for result in results] != list(range(len(documents))):
            raise failures.malformed(
                f"the engine did not give one score for each of {len(documents)} documents"
            )
        told = (self.usage.total_tokens or self.usage.prompt_tokens) if self.usage else None
        tokens = told or sum([(byte_length(query) + byte_length(each)) // 4 + 1 for each in documents])
        return tuple([result.relevance_score for result in results]), Usage(tokens)
