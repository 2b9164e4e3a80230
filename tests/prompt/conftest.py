import json
from pathlib import Path

import pytest
import tiktoken
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from llm_server.embedded.starter import REPOSITORY
from tests.support.parts import needs


@pytest.fixture(scope="session")
def encoding():
    """The starter model's vocabulary for tiktoken, whose own cannot be downloaded in CI."""
    needs("the starter model's vocabulary")
    name = "tokenizer.json"
    path = try_to_load_from_cache(REPOSITORY, name) or hf_hub_download(REPOSITORY, name)
    vocabulary = json.loads(Path(path).read_bytes())["model"]["vocab"]
    # Byte-level vocabularies spell the unprintable bytes with the characters from U+0100 on.
    printable = [byte for byte in range(33, 256) if chr(byte).isprintable()]
    others = sorted(set(range(256)) - set(printable))
    spelling = {256 + place: byte for place, byte in enumerate(others)}
    ranks = {token.translate(spelling).encode("latin-1"): rank for token, rank in vocabulary.items()}
    for byte in range(256):
        ranks.setdefault(bytes([byte]), len(ranks))
    pattern = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    return tiktoken.Encoding("starter", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
