from itertools import pairwise

import gguf
import pytest

from llm_server.config import ModelConfig
from llm_server.embedded.engines import engine_options
from llm_server.embedded.sources import ModelFiles


@pytest.mark.parametrize(
    ("pools", "context", "batch"), [(True, 2048, "2048"), (True, 32768, "8192"), (False, 2048, None)]
)
def test_only_an_embedding_model_gets_a_batch_as_long_as_its_context(tmp_path, pools, context, batch):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "qwen3")
    if pools:
        writer.add_pooling_type(gguf.PoolingType.LAST)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    options = engine_options(ModelConfig(source=str(path), context=context), ModelFiles((str(path),)))
    values = dict(pairwise(options))
    assert values.get("-b") == values.get("-ub") == batch
    assert values.get("--pooling") == "mean"  # with no `task`, whatever the file declares


@pytest.mark.parametrize(
    ("pooling", "task", "flags"),
    [
        (gguf.PoolingType.RANK, None, {"--reranking"}),
        (None, "rerank", {"--reranking"}),
        (None, "embedding", {"--embeddings", "--pooling"}),
        (gguf.PoolingType.CLS, None, {"--embeddings", "--pooling"}),
        (gguf.PoolingType.CLS, "embedding", {"--embeddings"}),
    ],
)
def test_the_file_or_the_setting_chooses_the_flags(tmp_path, pooling, task, flags):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "qwen3")
    if pooling:
        writer.add_pooling_type(pooling)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    model = ModelConfig(source=str(path), task=task, embeddings=False)
    options = engine_options(model, ModelFiles((str(path),)))
    assert {"--reranking", "--embeddings", "--pooling"}.intersection(options) == flags
    assert dict(pairwise(options))["-ub"] == "4096"
