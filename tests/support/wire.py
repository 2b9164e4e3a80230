"""Checks of what the gateway sends. The SDKs build their objects without validating them."""

import json
from types import SimpleNamespace

from pydantic import TypeAdapter

from llm_server.config import ModelConfig
from llm_server.errors import GatewayError
from llm_server.pipeline.preferences import apply_preferences


def strictly(kind, value):
    """`value`, which is JSON data, as one of an SDK's types, with no field missing or converted."""
    return TypeAdapter(kind).validate_json(json.dumps(value), strict=True)


def refusal(translate, **fields):
    """The error that `translate` raises for a body with these fields."""
    try:
        translate(**fields)
    except GatewayError as error:
        assert error.status == 400
        return error
    raise AssertionError(f"{fields} was accepted")


def under_strict_fields(request):
    """Check a request as the pipeline does for a model with strict_fields."""
    return apply_preferences(request, SimpleNamespace(config=ModelConfig(strict_fields=True)))
