"""Two small BERT models from the hub, an embedder and a reranker, turned into GGUF files for llama-server."""

import json
from pathlib import Path

import gguf
import numpy
from huggingface_hub import hf_hub_download

from llm_server.embedded.cache_folder import cache_path, creation_lock

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def encoder_gguf(repository):
    path = cache_path("models", f"{repository.partition('/')[2]}-F32.gguf")
    with creation_lock(path):
        if not path.exists():
            _convert(repository, partial := path.with_suffix(".partial"))
            partial.replace(path)
    return path


def _convert(repository, target):
    config, vocabulary, weights = (
        Path(hf_hub_download(repository, name)) for name in ("config.json", "vocab.txt", "model.safetensors")
    )
    shape = json.loads(config.read_bytes())
    writer = gguf.GGUFWriter(target, "bert")
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_layer_norm_eps(shape["layer_norm_eps"])
    writer.add_causal_attention(False)
    if repository == EMBEDDER:  # as with llama.cpp's own converter, a reranker declares no pooling
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    _describe_vocabulary(writer, vocabulary.read_text(encoding="utf-8").removesuffix("\n").split("\n"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, shape["num_hidden_layers"])
    for name, tensor in _tensors(weights):
        layer, _, part = name.removeprefix("bert.").rpartition(".")
        if layer not in _HEAD or repository == RERANKER:
            writer.add_tensor(f"{_HEAD.get(layer) or names.get_name(layer)}.{part}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_vocabulary(writer, words):
    """WordPiece marks a piece that goes on a word, and llama.cpp one that begins a word."""
    special = [word[0] + word[-1] == "[]" for word in words]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [
            word if is_special else word[2:] if word.startswith("##") else f"\u2581{word}"
            for word, is_special in zip(words, special, strict=True)
        ]
    )
    writer.add_token_types([gguf.TokenType.CONTROL if each else gguf.TokenType.NORMAL for each in special])
    writer.add_token_type_count(2)
    writer.add_bos_token_id(words.index("[CLS]"))
    writer.add_eos_token_id(words.index("[SEP]"))
    writer.add_sep_token_id(words.index("[SEP]"))
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)


def _tensors(path):
    data = path.read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:body]).items():
        if entry.get("dtype") == "F32":
            start, end = entry["data_offsets"]
            yield name, numpy.frombuffer(data[body + start : body + end], "<f4").reshape(entry["shape"])
