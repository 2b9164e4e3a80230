"""A transcript in each of OpenAI's reply formats."""

import html
from collections.abc import Sequence

import msgspec
from flask import Response

from llm_server.api.body import json_response
from llm_server.api.streaming import event_stream
from llm_server.api.transcription.form import TranscriptionForm
from llm_server.backends.transcribing import Segment, decode_transcript
from llm_server.errors import unsupported
from llm_server.generation import Result
from llm_server.prompt.counting import AUDIO_TOKENS_PER_SECOND


def transcript_response(result: Result, form: TranscriptionForm) -> Response:
    """The result's one text is the engine's JSON."""
    source, wanted = result.choices[0].text, form.response_format
    transcript = decode_transcript(source)
    if form.stream:
        delta = {"type": "transcript.text.delta", "delta": transcript.text}
        done = {"type": "transcript.text.done", "text": transcript.text}
        return event_stream([b"data: %b\n\n" % msgspec.json.encode(event) for event in (delta, done)])
    if wanted == "text":
        return Response(f"{transcript.text.strip()}\n", content_type="text/plain; charset=utf-8")
    if "word" in form.timestamp_granularities and transcript.words is None:
        raise unsupported("timestamp_granularities", "the model's engine gives no times for words")
    if wanted != "json" and transcript.segments is None and transcript.words is None:
        raise unsupported("response_format", "the model's engine gives no times, so ask for json or text")
    if wanted == "srt":
        return Response(_srt(transcript.segments or ()), content_type="text/plain; charset=utf-8")
    if wanted == "vtt":
        return Response(_vtt(transcript.segments or ()), content_type="text/vtt; charset=utf-8")
    usage = {"type": "duration", "seconds": result.usage.prompt_tokens // AUDIO_TOKENS_PER_SECOND}
    return json_response({**msgspec.json.decode(source, type=dict[str, msgspec.Raw]), "usage": usage})


def _srt(segments: Sequence[Segment]) -> str:
    cues = enumerate(_cues(segments, ","), 1)
    return "".join([f"{number}\n{times}\n{text}\n\n" for number, (times, text) in cues])


def _vtt(segments: Sequence[Segment]) -> str:
    cues = [f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, ".")]
    return "".join(["WEBVTT\n\n", *cues])


def _cues(segments: Sequence[Segment], point: str) -> list[tuple[str, str]]:
    """Each text goes on one line, since a blank line would end its cue."""
    return [
        (f"{_time(each.start, point)} --> {_time(each.end, point)}", " ".join(each.text.split()))
        for each in segments
        if each.text.strip()
    ]


def _time(seconds: float, point: str) -> str:
    whole, ms = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"
