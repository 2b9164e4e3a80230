"""Embeddings."""

import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from llm_server.api.fields.reading import Fields, Preference, Refused
from llm_server.api.json_pieces import lazy_array
from llm_server.api.openai.prompts import Prompts, prompts_of
from llm_server.errors import invalid
from llm_server.generation import Choice, Request, Result


class EmbeddingBody(Fields, kw_only=True):
    input: Prompts
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    user: str = ""

    bulk = ("input",)

    refused: ClassVar[Mapping[str, Refused]] = {
        "truncate_prompt_tokens": Preference("an input that is too long is refused, never cut")
    }


def embedding_request(body: EmbeddingBody) -> Request:
    prompts = prompts_of(body.input, "input")
    return Request(body.model, prompts=prompts, task="embed", user=body.user, ignored=body.ignored)


def embedding_reply(result: Result, model: str, body: EmbeddingBody) -> dict[str, Any]:
    check_dimensions(result, body.dimensions)

    def entry(index: int, choice: Choice) -> dict[str, Any]:
        vector = shortened(choice.vector, body.dimensions)
        embedding = vector if body.encoding_format == "base64" else floats(vector)
        return {"object": "embedding", "index": index, "embedding": embedding}

    tokens = result.usage.prompt_tokens
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": lazy_array(entry, result.choices), "model": model, "usage": usage}


def check_dimensions(result: Result, dimensions: int | None) -> None:
    size = min([len(choice.vector) // 4 for choice in result.choices])
    if dimensions and dimensions > size:
        raise invalid(
            f"'dimensions' is {dimensions}, but the model's vectors have only {size}.", "dimensions"
        )


def floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def shortened(vector: bytes, dimensions: int | None) -> bytes:
    """The first dimensions, scaled to length 1."""
    if not dimensions or 4 * dimensions == len(vector):
        return vector
    kept = floats(vector[: 4 * dimensions])
    length = math.hypot(*kept) or 1
    return struct.pack(f"<{dimensions}f", *[value / length for value in kept])
