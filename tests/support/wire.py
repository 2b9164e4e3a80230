"""Checks of what the gateway sends. The SDKs build their objects without validating them."""

import json

from pydantic import TypeAdapter

from llm_server.errors import GatewayError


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
