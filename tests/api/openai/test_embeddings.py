import math

import openai
import pytest
from openai.types import CreateEmbeddingResponse

from tests.support.wire import strictly


def vectors(client, given, **options):
    return [each.embedding for each in client.embeddings.create(model="chat", input=given, **options).data]


def test_floats_and_base64_are_the_same_vectors_in_the_order_given(gateway, client):
    reply = strictly(CreateEmbeddingResponse, gateway.post("/v1/embeddings", {"input": ["a", "b c"]}).json())
    assert [each.index for each in reply.data] == [0, 1]
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (3, 3)
    a, b = vectors(client, "a") + vectors(client, "b c")
    assert [each.embedding for each in reply.data] == [a, b]
    assert a != b


def test_token_arrays_are_embedded_as_their_texts(gateway, client):
    a, b = gateway.engine.tokenize("one two"), gateway.engine.tokenize("three")
    assert vectors(client, a) == vectors(client, "one two")
    assert vectors(client, [a, b]) == vectors(client, ["one two", "three"])


def test_fewer_dimensions_are_the_first_ones_at_length_one(client):
    [full], [short] = vectors(client, "a"), vectors(client, "a", dimensions=3)
    assert short == pytest.approx([value / math.hypot(*full[:3]) for value in full[:3]])
    assert vectors(client, "a", dimensions=len(full)) == [full]


@pytest.mark.parametrize(
    ("given", "options", "param"),
    [
        ([], {}, "input"),
        (["a", ""], {}, "input[1]"),
        (["a"] * 2049, {}, "input"),
        ("word " * 3000, {}, "input"),
        ("a", {"dimensions": 9}, "dimensions"),
        ("a", {"encoding_format": "int8"}, "encoding_format"),
    ],
    ids=["none", "empty", "many", "long", "dimensions", "format"],
)
def test_a_refusal_names_its_field(client, given, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        vectors(client, given, **options)
    assert raised.value.param == param
