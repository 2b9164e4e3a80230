"""Embeddings."""

import math
import struct
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw
from msgspec.json import encode

from llm_server.api.fields.reading import Fields
from llm_server.api.openai.prompts import Prompts, prompts_of
from llm_server.errors import invalid
from llm_server.generation import Request, Result
from llm_server.pacing import give_way

_STRETCH = 16  # vectors written before other users' streams run


class EmbeddingBody(Fields, kw_only=True):
    input: Prompts
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    user: str = ""


def embedding_request(body: EmbeddingBody) -> Request:
    return Request(body.model, prompts=prompts_of(body.input, "input"), task="embed", user=body.user)


def embedding_reply(result: Result, model: str, body: EmbeddingBody) -> dict[str, Any]:
    """Each vector is already JSON, as a msgspec.Raw."""
    data = []
    for index, choice in enumerate(result.choices):
        if index % _STRETCH == _STRETCH - 1:
            give_way()
        vector = _shortened(choice.vector, body.dimensions) if body.dimensions else choice.vector
        embedding = encode(vector if body.encoding_format == "base64" else _floats(vector))
        data.append({"object": "embedding", "index": index, "embedding": Raw(embedding)})
    tokens = result.usage.prompt_tokens
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model, "usage": usage}


def _floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def _shortened(vector: bytes, dimensions: int) -> bytes:
    """The first dimensions, scaled to length 1."""
    size = len(vector) // 4
    if dimensions > size:
        raise invalid(
            f"'dimensions' is {dimensions}, but the model's vectors have only {size}.", "dimensions"
        )
    if dimensions == size:
        return vector
    kept = _floats(vector[: 4 * dimensions])
    length = math.hypot(*kept) or 1
    return struct.pack(f"<{dimensions}f", *[value / length for value in kept])
