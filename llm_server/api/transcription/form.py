"""The fields that come with a recording, and the request that they make."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta
from werkzeug.datastructures import MultiDict

from llm_server.api.fields.reading import Fields, Preference, Refused, read
from llm_server.api.transcription.recording import Recording
from llm_server.errors import invalid
from llm_server.generation import Audio, Request, Sampling

_LISTS = ("timestamp_granularities", "include", "known_speaker_names", "known_speaker_references")
# The gateway writes these formats itself, since engines such as vLLM lack them.
_MADE_FROM = {"text": "json", "srt": "verbose_json", "vtt": "verbose_json"}


class TranscriptionForm(Fields, kw_only=True):
    model: str = ""
    language: str = ""
    prompt: str = ""
    hotwords: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    stream: bool = False
    user: str = ""

    refused: ClassVar[Mapping[str, Refused]] = {
        "chunking_strategy": Preference("the engine decides where to cut the audio", neutral=("auto",)),
        "include": Refused("a transcript has no logprobs here"),
        "known_speaker_names": Refused("speakers cannot be named"),
        "known_speaker_references": Refused("speakers cannot be named"),
    }


def read_form(given: MultiDict[str, str]) -> TranscriptionForm:
    fields: dict[str, object] = {}
    for key, values in given.lists():
        name = key.partition("[")[0]  # clients write a list as name[], and an object as name[field]
        fields[name] = values if name in _LISTS else values[-1]
    form = read(msgspec.json.encode(fields), TranscriptionForm)
    if "word" in form.timestamp_granularities and form.response_format != "verbose_json":
        raise invalid("The times of words need the response_format verbose_json.", "timestamp_granularities")
    if form.stream and form.response_format not in ("json", "text"):
        raise invalid("Only the formats json and text can be streamed.", "stream")
    return form


def transcription_request(form: TranscriptionForm, recording: Recording, file: str) -> Request:
    engine_format = _MADE_FROM.get(form.response_format, form.response_format)
    fields = [("response_format", engine_format), ("temperature", str(form.temperature))]
    fields += [(name, text) for name in ("language", "prompt", "hotwords") if (text := getattr(form, name))]
    if form.response_format == "verbose_json":
        fields += [("timestamp_granularities[]", each) for each in sorted(set(form.timestamp_granularities))]
    elif form.response_format == "diarized_json":
        fields.append(("chunking_strategy", "auto"))  # OpenAI requires it past 30 seconds
    return Request(
        form.model,
        task="transcribe",
        sampling=Sampling(temperature=form.temperature),
        audio=Audio(recording.sha256, recording.size, recording.suffix, recording.seconds, tuple(fields)),
        audio_file=file,
        user=form.user,
        ignored=form.ignored,
    )
