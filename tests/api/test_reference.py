import re
from pathlib import Path

import pytest

from llm_server.api import lightllm
from llm_server.api.anthropic.request import MessagesBody
from llm_server.api.openai.chat import ChatBody
from llm_server.api.openai.completions import CompletionBody
from llm_server.api.openai.embeddings import EmbeddingBody

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


@pytest.mark.parametrize(
    "shape", [ChatBody, CompletionBody, EmbeddingBody, MessagesBody, lightllm.Body, lightllm.Parameters]
)
def test_the_reference_names_every_field_that_is_taken_or_refused(shape):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE.read_text(encoding="utf-8")))))
    fields = {re.sub(r"^guided_.*", "guided_", name) for name in (*shape.__struct_fields__, *shape.refused)}
    assert fields - named == set()
