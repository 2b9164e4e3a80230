"""An engine that fails gives a clear error in bounded time, and never a reply that looks complete."""

import itertools
import json
import subprocess
import sys
import threading
import urllib.request

import pytest

from llm_server.backends import discover, failures
from llm_server.config import BackendConfig
from llm_server.errors import CONTEXT_EXCEEDED, EngineError
from llm_server.generation import Call, Message, Placement, Text, collect
from tests.support.parts import wait_until

KINDS = ["llama.cpp", "openai", "vllm", "sglang", "lightllm", "ollama"]
HASTY = {"first_token_seconds": 0.1, "silence_seconds": 0.1}
CODES = {
    "500": "engine_error",
    "error": "engine_error",
    "cut": "engine_cut_off",
    "ended": "engine_cut_off",
    "garbage": "engine_bad_reply",
    "silent": "engine_timeout",
    "chatter": "engine_timeout",
}
RAW = Call(prompt="Hi", max_tokens=50)


def calls(info):
    chat = [Call((Message.of("user", "Hi"),), stop=("zz",))] if info.has_template else []
    return [RAW, *chat]


def failure(backend, info, call=RAW):
    events = []
    with pytest.raises(EngineError) as raised:
        for event in backend.generate(call, info, Placement()):
            events.append(event)
    assert all(isinstance(event, Text) for event in events)
    assert "127.0.0.1" not in raised.value.message
    return raised.value


def impatient(backend, **limits):
    """The same engine with short time limits, which a probe on a busy machine would not meet."""
    return type(backend)(BackendConfig(backend.config.url, **(limits or HASTY)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", CODES)
def test_fault_is_an_error_that_leaves_the_engine_in_service(scripted, kind, fault):
    engine, backend, info = scripted(kind)
    engine.fault = fault
    backend = impatient(backend) if CODES[fault] == "engine_timeout" else backend
    for call, engine.fault_after in zip(calls(info), (2, 0), strict=False):
        error = failure(backend, info, call)
        assert (error.code, error.down) == (CODES[fault], False)
    wait_until(lambda: engine.running == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_engine_that_is_down_or_loading_is_marked_so_and_recovers(scripted, kind):
    engine, backend, info = scripted(kind)
    for spoil in (lambda: setattr(engine, "fault", "loading"), engine.stop):
        spoil()
        assert failure(backend, info).down
        for look in (lambda: backend.check(info), backend.probe, lambda: discover(backend.config)):
            with pytest.raises(EngineError) as raised:
                look()
            assert raised.value.down and engine.url in raised.value.detail
    engine.fault = None
    engine.start()
    assert collect(backend.generate(RAW, info, Placement())).choices[0].finish == "stop"


@pytest.mark.parametrize("kind", KINDS)
def test_restart_with_other_weights_is_noticed(scripted, kind):
    engine, backend, info = scripted(kind)
    engine.weights = "two"
    assert not backend.check(info)
    assert backend.probe().fingerprint != info.fingerprint


@pytest.mark.parametrize("kind", KINDS)
def test_closing_the_generator_stops_the_engine_which_was_never_down(scripted, kind):
    engine, backend, info = scripted(kind, slots=1, reply=itertools.repeat(" x"))
    engine.hold(after=2)
    events = backend.generate(RAW, info, Placement())
    assert next(events) == Text(" x")
    assert backend.check(info) and backend.probe() == info
    events.close()
    wait_until(lambda: engine.cancelled == 1 and engine.running == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_comment_lines_and_single_bytes_change_nothing(scripted, kind):
    _, backend, info = scripted(kind, reply="你好 🙂\u2028ok", comments=True, bytewise=True)
    for call in calls(info):
        assert collect(backend.generate(call, info, Placement())).choices[0].text == "你好 🙂\u2028ok"


def test_wait_for_the_first_token_has_a_limit_of_its_own(scripted):
    engine, backend, info = scripted()
    engine.hold()
    release = threading.Timer(0.3, engine.hold, [1])
    release.start()
    events = impatient(backend, silence_seconds=0.05).generate(RAW, info, Placement())
    assert next(events) == Text("Hello")
    with pytest.raises(EngineError, match="in time"):
        next(events)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_engine_fails_its_check_but_a_plain_server_may_be_only_busy(scripted, kind):
    engine, backend, info = scripted(kind)
    engine.fault = "frozen"
    if kind == "openai":
        assert impatient(backend).check(info)
    else:
        with pytest.raises(EngineError, match=r"in time|cannot be reached"):
            impatient(backend).check(info)


def test_engine_killed_mid_stream_is_an_error():
    command = [sys.executable, "-m", "tests.support.scripted"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            backend, info = discover(BackendConfig(url))
            urllib.request.urlopen(f"{url}/scripted", b'{"hold": 1}').close()
            events = backend.generate(RAW, info, Placement())
            next(events)
            with urllib.request.urlopen(f"{url}/scripted") as counters:
                assert json.load(counters)["running"] == 1
        finally:
            process.kill()
    with pytest.raises(EngineError, match="broke off"):
        list(events)


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (400, {"error": {"type": "exceed_context_size_error", "message": "no"}}, (400, CONTEXT_EXCEEDED)),
        (400, {"error": {"code": "context_length_exceeded", "message": "no"}}, (400, CONTEXT_EXCEEDED)),
        (400, {"error": {"message": "Regular constraint is too long."}}, (400, "engine_refused")),
        (0, {"error": {"code": 400, "message": "bad grammar"}}, (400, "engine_refused")),
        (0, {"object": "error", "code": 400, "message": "bad"}, (400, "engine_refused")),
        (417, {"message": "top_k must be -1"}, (400, "engine_refused")),
        (422, {"detail": [{"msg": "field required"}]}, (400, "engine_refused")),
        (
            500,
            {"error": {"message": "Error: Jinja Exception: roles must alternate"}},
            (400, "engine_refused"),
        ),
        (500, {"error": {"message": "Context size has been exceeded."}}, (502, "engine_error")),
        (503, {"error": "server busy, please try again"}, (503, "engine_busy")),
        (429, "slow down", (503, "engine_busy")),
        (401, {}, (502, "engine_misconfigured")),
        (302, "", (502, "engine_misconfigured")),
        (502, [1], (502, "engine_error")),
    ],
)
def test_blame_falls_on_the_request_or_on_the_engine(status, body, expected):
    error = failures.from_status(status, json.dumps(body).encode(), "http://gpu:80")
    assert (error.status, error.code) == expected
    assert isinstance(error, EngineError) == (error.status >= 500)
    assert not getattr(error, "down", False)


def test_clients_see_no_address_and_the_log_no_prompt():
    words = b'{"error": "failed at gpu-7:80, http://10.0.0.1/x and 10.0.0.2:9: secret prompt"}'
    refused = failures.from_status(400, words, "http://gpu-7:80")
    assert "gpu-7" not in refused.message and "10.0" not in refused.message
    for status in (400, 500):
        error = failures.from_status(status, words, "http://gpu-7:80", {"prompt": "My secret prompt"})
        assert "secret" not in error.detail + error.redacted and "failed at gpu-7:80" in error.detail
