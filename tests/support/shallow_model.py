"""The starter model with only its first layer, for tests of a real engine in which the text does not matter.

It has the same vocabulary and template, reads prompts far faster, and writes nonsense.
"""

from llm_server.embedded.cache_folder import cache_path, creation_lock
from tests.support.parts import starter_gguf

# For llama-server, which answers 500 if it happens to draw half a character.
SEEDED = ["--seed", "1"]


def shallow_gguf():
    source = starter_gguf()
    path = cache_path("models", f"{source.stem}-one-layer.gguf")
    with creation_lock(path):
        if not path.exists():
            _copy_first_layer(source, partial := path.with_suffix(".partial"))
            partial.replace(path)
    return path


def _copy_first_layer(source, target):
    import gguf

    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "llama")
    for name, field in reader.fields.items():
        if name == "llama.block_count":
            writer.add_block_count(1)
        elif name != "general.architecture" and not name.startswith("GGUF."):  # the writer adds those
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk.") or tensor.name.startswith("blk.0."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
