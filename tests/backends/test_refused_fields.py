import json

import pytest

from llm_server.backends import failures
from llm_server.backends.abilities import same_names
from llm_server.backends.openai import OpenAI
from llm_server.backends.refused_fields import RefusedFields, refused_fields

SENT = same_names("temperature", "top_k", "min_p", "reasoning_effort")


def read(message, prompt="Hi"):
    body = json.dumps({"error": {"message": message}}).encode()
    error = failures.from_status(400, body, "http://engine", {"prompt": prompt})
    return refused_fields(error, SENT, OpenAI.abilities.tentative)


@pytest.mark.parametrize(
    ("message", "names"),
    [
        ("Unrecognized request arguments supplied: min_p, top_k", ("top_k", "min_p")),
        ("Unknown parameter: 'top_k'.", ("top_k",)),
        ("[{'type': 'extra_forbidden', 'loc': ['body', 'min_p'], 'input': 0.1}]", ("min_p",)),
        ("unknown field `min_p`, expected one of `temperature`, `top_k`", ("min_p",)),
        ("property 'top_k' is unsupported", ("top_k",)),
        ("Unexpected fields in the request: {'min_p'}", ("min_p",)),
        ("top_k is not supported", ("top_k",)),
        ("Unsupported parameter: 'temperature'", ("temperature",)),
    ],
)
def test_a_field_that_the_engine_does_not_know(message, names):
    assert read(message) == RefusedFields(names, unknown=True)


@pytest.mark.parametrize(
    ("message", "names"),
    [
        ("top_k must be at most 100", ("top_k",)),
        ("Unsupported value: 'reasoning_effort' does not support 'max'", ("reasoning_effort",)),
        ("Bad request", ("top_k", "min_p")),
    ],
)
def test_a_refusal_that_holds_for_this_request_only(message, names):
    assert read(message) == RefusedFields(names, unknown=False)


def test_a_quoted_prompt_teaches_nothing():
    prompt = "Why do I get unknown field top_k here?"
    assert not read(f"Cannot render: {prompt}", prompt).unknown
