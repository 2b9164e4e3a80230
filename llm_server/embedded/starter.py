"""The starter model: its publisher's safetensors, turned into a Q8_0 GGUF without torch."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_server.embedded.cache_folder import cache_path, creation_lock

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def starter_path() -> Path:
    return cache_path("models", "SmolLM2-135M-Instruct-Q8_0.gguf")


def make_starter() -> None:
    from huggingface_hub import hf_hub_download

    path = starter_path()
    with creation_lock(path):
        if not path.exists():
            print(f"Downloading the starter model, {REPOSITORY} (270 MB)", file=sys.stderr)
            shape, tokenizer, chat, weights = (
                Path(hf_hub_download(REPOSITORY, name))
                for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
            )
            print(f"Converting it to {path}", file=sys.stderr)
            partial = path.with_suffix(".partial")
            _convert(_json(shape), _json(tokenizer), _json(chat)["chat_template"], weights, partial)
            partial.replace(path)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _convert(shape: Any, tokenizer: Any, template: str, weights: Path, target: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(target, "llama")
    _describe_shape(writer, shape)
    _describe_vocabulary(writer, shape, tokenizer)
    writer.add_chat_template(template)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in _tensors(weights):
        if rotated := re.search(r"\.([qk])_proj\.", name):
            # The hub stores each head's two rotary halves one after the other; llama.cpp interleaves them.
            heads = shape["num_attention_heads" if rotated[1] == "q" else "num_key_value_heads"]
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        if tensor.ndim == 2:
            writer.add_tensor(stored, gguf.quantize(tensor, q8), raw_dtype=q8)
        else:
            writer.add_tensor(stored, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_shape(writer: Any, shape: Any) -> None:
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    writer.add_rope_freq_base(shape["rope_theta"])
    writer.add_rope_dimension_count(shape["hidden_size"] // shape["num_attention_heads"])


def _describe_vocabulary(writer: Any, shape: Any, tokenizer: Any) -> None:
    from gguf import TokenType

    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(shape["bos_token_id"])
    writer.add_eos_token_id(shape["eos_token_id"])
    writer.add_pad_token_id(shape["pad_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path: Path) -> Iterator[tuple[str, Any]]:
    """Each tensor as float32. numpy has no bfloat16, but that is just the upper half of a float32."""
    import numpy

    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        index.pop("__metadata__", None)
        body = file.tell()
        for name, entry in index.items():
            start, end = entry["data_offsets"]
            file.seek(body + start)
            halves = numpy.frombuffer(file.read(end - start), "<u2")
            yield name, (halves.astype(numpy.uint32) << 16).view(numpy.float32).reshape(entry["shape"])
