"""A real embedder and a real reranker on llama-server, with the options that an embedded engine gets."""

import math

import pytest

from llm_server.config import ModelConfig
from llm_server.embedded.tasks import task_of, task_options
from tests.support.encoders import EMBEDDER, RERANKER, encoder_gguf
from tests.support.gateway import Gateway
from tests.support.parts import llama_server

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Bananas are yellow.", "Berlin has a population of 3.5 million people.", "Berlin has museums."]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory, redis_url):
    def serve(repository, task):
        weights = str(encoder_gguf(repository))
        assert task_of(ModelConfig(), weights) == task
        options = task_options(ModelConfig(), weights, 512)
        return llama_server(tmp_path_factory.mktemp(task), model=weights, context=512, args=options)

    with serve(EMBEDDER, "embedding") as embedder, serve(RERANKER, "rerank") as reranker:
        engines = {"embedder": embedder, "reranker": reranker}
        models = {name: {"backends": [{"url": engine.url}]} for name, engine in engines.items()}
        with Gateway(tmp_path_factory.mktemp("encoders"), redis_url, models=models) as gateway:
            yield gateway


def test_each_is_found_and_refuses_the_others_work(encoders):
    assert [model["task"] for model in encoders.get("/v1/models").json()["data"]] == ["embedding", "rerank"]
    assert encoders.chat(model="embedder").status_code == 400
    refused = encoders.post("/v1/embeddings", {"model": "reranker", "input": "a"})
    assert refused.status_code == 400
    assert "Use 'embedder'" in refused.text


def test_both_find_the_answer(encoders):
    ranked = encoders.post("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS}).json()["results"]
    assert [each["index"] for each in ranked] == [1, 2, 0]
    data = encoders.post("/v1/embeddings", {"input": [QUERY, *DOCUMENTS]}).json()["data"]
    query, *documents = [each["embedding"] for each in data]
    assert sorted(range(3), key=lambda index: math.dist(query, documents[index])) == [1, 2, 0]


def test_a_long_document_is_refused_or_cut(encoders):
    body = {"query": QUERY, "documents": [DOCUMENTS[1] * 100]}
    assert encoders.post("/v1/rerank", body).json()["error"]["param"] == "documents[0]"
    cut = encoders.post("/v2/rerank", body | {"max_tokens_per_doc": 4096})
    assert 400 < cut.json()["usage"]["total_tokens"] <= 512
