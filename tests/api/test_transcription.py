import io
import os
import random
import struct
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from openai.types.audio import Transcription

from llm_server.api.transcription.recording import examine
from llm_server.config import MIB
from llm_server.records import disk
from tests.support.parts import wait_until
from tests.support.wire import strictly

PATH = "/v1/audio/transcriptions"
TEXT = "Hello from the scripted engine."


def wav(seconds, seed=0):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(random.Random(seed).randbytes(32000 * seconds))
    return data.getvalue()


def send(gateway, audio=None, *, key=None, **fields):
    files = {"file": ("talk.wav", wav(2) if audio is None else audio)}
    return gateway.request("POST", PATH, key=key, data=fields, files=files)


def kept(gateway):
    return list(gateway.config.server.files_path.glob("*"))


@pytest.fixture
def transcribe(lab):
    with lab.client() as client:
        yield lambda **fields: client.audio.transcriptions.create(
            **{"model": "whisper", "file": ("Our Plans.WAV", wav(2))} | fields
        )
    wait_until(lambda: not kept(lab))


def test_the_engine_gets_the_bytes_and_fields_but_not_the_files_name(lab, transcribe):
    assert transcribe(language="de", prompt="Grüße\r\n--", temperature=0.5).text == TEXT
    [seen] = lab.engines["whisper"].requests
    assert seen.body == {
        "model": ["scripted"],
        "response_format": ["json"],
        "temperature": ["0.5"],
        "language": ["de"],
        "prompt": ["Grüße\r\n--"],
        "file": wav(2),
        "filename": "audio.wav",
    }


def test_each_format(lab, transcribe):
    lab.engines["whisper"].reply = "Hi a <b>\n\nc"
    assert transcribe(response_format="text") == "Hi a <b>\n\nc\n"
    assert transcribe(response_format="srt") == (
        "1\n00:00:00,000 --> 00:00:01,250\nHi\n\n2\n00:00:01,250 --> 01:02:05,500\na <b> c\n\n"
    )
    assert transcribe(response_format="vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.250\nHi\n\n00:00:01.250 --> 01:02:05.500\na &lt;b&gt; c\n\n"
    )
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration, verbose.segments[1].start) == ("en", 3725.5, 1.25)
    delta, done = transcribe(stream=True)
    assert delta.delta == done.text == "Hi a <b>\n\nc"


@pytest.mark.parametrize(("model", "seconds"), [("whisper", 3726), ("other-whisper", 7)])
def test_it_is_charged_by_the_length_that_the_engine_or_else_the_file_tells(lab, model, seconds):
    reply = strictly(Transcription, send(lab, wav(7), model=model).json())
    assert reply.usage.seconds == seconds
    assert lab.get("/stats/me").json()["in_use"]["tokens_per_day"] == 10 * seconds


def test_a_recording_past_the_limit_of_tokens_never_reaches_the_engine(lab):
    key = lab.new_key(tier="small")
    assert send(lab, wav(11), key=key, model="other-whisper").status_code == 429
    assert (lab.engines["other-whisper"].requests, kept(lab)) == ([], [])
    assert send(lab, wav(9), key=key, model="other-whisper").status_code == 200


def test_the_cache_goes_by_the_audio_and_the_fields(lab):
    variants = [{}, {"response_format": "text"}, {"audio": wav(2, 1)}, {"language": "fr"}, {"temperature": 1}]
    found = [send(lab, **each).headers["x-cache"] for each in variants]
    assert found == ["miss", "hit", "miss", "miss", "bypass"]


def test_25_mib_pass_through_files_dir_and_not_redis(lab):
    engine, audio = lab.engines["whisper"], random.Random(0).randbytes(25 * MIB)
    engine.hold()
    received = lab.store.redis.info("stats")["total_net_input_bytes"]
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(send, lab, audio)
        wait_until(lambda: engine.running)
        [file] = kept(lab)
        assert (file.stat().st_size, file.stat().st_mode & 0o777) == (len(audio), 0o600)
        engine.release()
        assert sent.result().json()["text"] == TEXT
    assert lab.store.redis.info("stats")["total_net_input_bytes"] - received < 5 * MIB
    assert engine.requests[0].body["file"] == audio
    refused = send(lab, audio + b"x")
    assert (refused.status_code, kept(lab)) == (413, [])
    assert "25 MiB" in refused.text


def upload(gateway, share=1.0):
    """A socket on which that share of a request has been sent."""
    request = requests.Request("POST", gateway.url, files={"file": ("a.wav", wav(20))}).prepare()
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    client = gateway.connect()
    client.sendall(f"POST {PATH} HTTP/1.1\r\nHost: x\r\nx-api-key: {gateway.key}\r\n{head}\r\n".encode())
    client.sendall(request.body[: int(len(request.body) * share)])
    return client


def test_a_client_that_leaves_stops_its_own_job_only_and_leaves_no_audio(lab):
    engine = lab.engines["whisper"]
    with upload(lab, 0.8):
        wait_until(lambda: kept(lab))
    wait_until(lambda: not kept(lab))
    engine.hold()
    with upload(lab) as staying:
        with upload(lab):
            wait_until(lambda: engine.running == 2)
        wait_until(lambda: engine.running == len(kept(lab)) == 1)
        engine.release()
        assert staying.recv(12) == b"HTTP/1.1 200"
    assert not kept(lab)


def test_a_failure_leaves_no_audio(lab):
    refused = send(lab, b"not audio")
    assert (refused.status_code, kept(lab)) == (400, [])
    assert "unsupported audio" in refused.text
    lab.engines["whisper"].fault = "500"
    assert (send(lab).status_code, kept(lab)) == (502, [])


def test_the_audio_of_a_process_that_died_is_swept(lab, tmp_path):
    old, fresh = (tmp_path / f"audio-{digit * 32}" for digit in "12")
    old.touch()
    fresh.touch()
    os.utime(old, (0, time.time() - disk.ORPHAN_SECONDS - 1))
    disk.remove_orphans(lab.store, tmp_path)
    assert list(tmp_path.iterdir()) == [fresh]


def test_the_disk_floor_and_the_accounts_queued_bytes_hold(start_gateway):
    gateway = start_gateway({"kind": "vllm", "task": "transcription"}, limits={"max_queued_bytes": MIB})
    gateway.engine.hold()
    with upload(gateway):
        wait_until(lambda: gateway.engine.running)
        assert "max_queued_bytes" in send(gateway, wav(20, 1)).json()["error"]["message"]
    gateway.engine.release()
    gateway.reload(storage={"min_free_bytes": 2**60})
    wait_until(lambda: send(gateway).status_code == 503)
    assert "too little room" in send(gateway).text
    wait_until(lambda: not kept(gateway))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": ("a.wav", b"")}, "file"),
        ({"response_format": "docx"}, "response_format"),
        ({"response_format": "srt", "model": "other-whisper"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (
            {"timestamp_granularities": ["word", "segment"], "response_format": "verbose_json"},
            "timestamp_granularities",
        ),
        ({"temperature": 3}, "temperature"),
        ({"include": ["logprobs"]}, "include"),
    ],
)
def test_a_refusal_names_its_field(transcribe, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        transcribe(**fields)
    assert raised.value.param == param


@pytest.mark.parametrize("stated", [160000, 0, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_has_its_true_length(tmp_path, stated):
    audio = wav(5)
    (path := tmp_path / "audio").write_bytes(audio[:40] + struct.pack("<I", stated) + audio[44:])
    assert examine(path, "").seconds == pytest.approx(5, abs=0.01)
