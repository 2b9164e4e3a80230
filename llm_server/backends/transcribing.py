"""OpenAI's transcription route, as engines have it. They are always asked for one of its JSON formats."""

import mimetypes
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from llm_server.backends import failures
from llm_server.generation import Audio, Usage
from llm_server.prompt.counting import audio_tokens

Seconds = Annotated[float, Meta(ge=0, le=10**7)]


class Segment(Struct):
    start: Seconds
    end: Seconds
    text: str


class _Usage(Struct):
    seconds: Seconds | None = None


class Transcript(Struct):
    """The fields that the gateway reads. The engine's other fields reach the client as they are."""

    text: str
    duration: Seconds | None = None
    usage: _Usage | None = None
    segments: list[Segment] | None = None
    words: list[msgspec.Raw] | None = None


# Not strict, since some engines write a duration as text.
decode_transcript = msgspec.json.Decoder(Transcript, strict=False).decode


class Form(NamedTuple):
    data: bytes
    content_type: str


def form(model: str, audio: Audio, data: bytes) -> Form:
    """The client's own file name never reaches the engine."""
    from urllib3 import encode_multipart_formdata  # web processes have no need of urllib3

    name = f"audio{audio.suffix}"
    file = (name, data, mimetypes.guess_type(name)[0] or "application/octet-stream")
    return Form(*encode_multipart_formdata([("model", model), *audio.fields, ("file", file)]))


def read(answer: bytes, audio: Audio) -> tuple[str, Usage]:
    try:
        transcript, text = decode_transcript(answer), answer.decode()
    except ValueError as error:
        raise failures.malformed(f"the engine's transcript is not as OpenAI has it: {error}") from None
    told = (transcript.usage.seconds if transcript.usage else None) or transcript.duration
    return text, Usage(audio_tokens(told or audio.seconds))
