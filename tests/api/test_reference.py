import re
from pathlib import Path

import pytest

from llm_server.api import infill, lightllm, tokenizing
from llm_server.api.anthropic.request import MessagesBody
from llm_server.api.openai.chat import ChatBody
from llm_server.api.openai.completions import CompletionBody
from llm_server.api.openai.embeddings import EmbeddingBody
from llm_server.api.rerank import RerankBody
from llm_server.api.transcription.form import TranscriptionForm

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


@pytest.mark.parametrize(
    "shape",
    [
        ChatBody,
        CompletionBody,
        EmbeddingBody,
        MessagesBody,
        infill.FimBody,
        infill.InfillBody,
        tokenizing.TokenizeBody,
        lightllm.Body,
        lightllm.Parameters,
    ],
)
def test_the_reference_names_every_field_that_is_taken_or_refused(shape):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE.read_text(encoding="utf-8")))))
    fields = {re.sub(r"^guided_.*", "guided_", name) for name in (*shape.__struct_fields__, *shape.refused)}
    assert fields - named - {"ignored"} == set()


@pytest.mark.parametrize("shape", [RerankBody, TranscriptionForm])
def test_the_page_on_tasks_names_every_field(shape):
    named = set(re.findall(r"`(\w+)", PAGE.with_name("tasks.md").read_text(encoding="utf-8")))
    assert {*shape.__struct_fields__, *shape.refused} - named == {"ignored"}
