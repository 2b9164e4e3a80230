import gguf
import numpy as np
import pytest

from llm_server.embedded.gguf_size import require_whole
from llm_server.errors import SetupError


@pytest.mark.parametrize("alignment", [None, 64])
def test_file_cut_anywhere_is_found_out(tmp_path, alignment):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list(["a", "你好"])
    writer.add_token_scores([0.5, 1.5])
    writer.add_tensor("norm", np.ones(3, np.float16))
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("weight", gguf.quantize(np.ones((32, 32), np.float32), q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    require_whole(str(path))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(SetupError, match="Copy it again"):
            require_whole(str(path))
